"""Hand a Schedule to PyTorch's own runtime. No other source file uses its private pipelining names."""

from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from ..schedules.csv_format import format_rows, require_rising_losses
from ..schedules.schedule import Schedule
from ..schedules.validation import validate_training
from .check.equal_weights import CheckedLoss
from .step.loss import LossFn

if TYPE_CHECKING:
    from torch.distributed.pipelining import PipelineStage


def to_pytorch(
    schedule: Schedule,
    stages: "Iterable[PipelineStage]",
    loss_fn: LossFn,
    *,
    per_microbatch: bool = False,
    scale_grads: bool | None = None,
) -> Any:
    """A `torch.distributed.pipelining` schedule object that runs `schedule`. Call it on every rank.

    `stages` are this rank's PipelineStage objects. PyTorch counts every micro-batch equally. Where that
    is not the whole batch's loss, the step raises MismatchError, unless you ask for `per_microbatch`.
    Unless `scale_grads` is False, each step divides the gradients by M. For a sum it must be stated.
    """
    # Imported here, so that a PyTorch which has renamed it breaks this function and nothing else.
    from torch.distributed.pipelining.schedules import _PipelineScheduleRuntime

    validate_training(schedule)
    require_rising_losses(schedule.rows, schedule.virtual_stages - 1)
    if not callable(loss_fn):
        raise ValueError(f"loss_fn must be a function of (output, targets); got {loss_fn!r:.60}.")
    own_stages = _own_stages(schedule, stages)
    for stage in own_stages:
        _warm_up_with_other_ranks_only(stage)
    checked = CheckedLoss(loss_fn, is_stated=scale_grads is not None)

    class Runtime(_PipelineScheduleRuntime):
        def step(self, *args: Any, **options: Any) -> Any:
            checked.previous = None  # micro-batches of two steps need not be alike
            checked.is_divided = self.scale_grads
            return super().step(*args, **options)

        def _compute_loss(self, output: Any, target: Any, loss_kwargs: Any = None) -> Any:
            """Of a real micro-batch. PyTorch also calls `loss_fn` on made-up numbers, to learn shapes."""
            return (loss_fn if per_microbatch else checked)(output, target, **(loss_kwargs or {}))

    runtime = Runtime(own_stages, schedule.microbatches, loss_fn, scale_grads=scale_grads in (None, True))
    with TemporaryDirectory() as folder:
        file = Path(folder, "schedule.csv")
        # This runtime runs a pair's halves in turn. As two cells, each has its own span in a profile.
        file.write_text(format_rows(schedule.rows, pairs={}))
        runtime._load_csv(str(file))
    return runtime


def _warm_up_with_other_ranks_only(stage: Any) -> None:
    """Before the first step, PyTorch 2.10 and 2.11 have each stage exchange a number with its neighbors.

    At the turn of a V one neighbor is on the same rank, and gloo cannot send from a rank to itself.
    """
    with_all = getattr(stage, "_get_init_p2p_neighbors_ops", None)
    if with_all is None:  # a later PyTorch, which warms up in another way
        return
    rank = stage.group_rank
    stage._get_init_p2p_neighbors_ops = lambda: [op for op in with_all() if op.group_peer != rank]


def _own_stages(schedule: Schedule, stages: object) -> list[Any]:
    from torch.distributed.pipelining import PipelineStage

    found = list(stages) if isinstance(stages, Iterable) else []
    if not found or not all(isinstance(stage, PipelineStage) for stage in found):
        raise ValueError(f"stages must be a list of this rank's PipelineStage objects; got {stages!r:.60}.")
    found.sort(key=lambda stage: stage.stage_index)
    rank = found[0].group_rank
    ranks = found[0].group_size
    if ranks != schedule.stages:
        raise ValueError(f"The schedule is for {schedule.stages} ranks, but the process group has {ranks}.")
    for stage in found:
        if stage.num_stages != schedule.virtual_stages:
            raise ValueError(
                f"num_stages counts virtual stages, so it must be {schedule.virtual_stages}; "
                f"got {stage.num_stages}."
            )
    wanted = sorted(stage for stage, holder in schedule.placement.items() if holder == rank)
    if (given := [stage.stage_index for stage in found]) != wanted:
        raise ValueError(f"The schedule gives rank {rank} virtual stages {wanted}, but it was given {given}.")
    weights = [id(weight) for stage in found for weight in stage.submod.parameters() if weight.requires_grad]
    if len(set(weights)) < len(weights):
        raise ValueError(
            f"Two of rank {rank}'s stages share a weight, whose gradient PyTorch would divide by M twice; "
            "give each a copy and add their gradients."
        )
    return found
