"""A model cut across processes that stay alive from step to step. This is the caller's side."""

import math
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence, Sized
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, Self, TypeVar

import torch
from torch import Tensor
from tqdm import tqdm

from ..analysis.costs import Costs
from ..analysis.simulation import simulate
from ..analysis.trace import Trace
from ..arguments import require_count, require_positive, takes
from ..schedules.schedule import Schedule
from ..schedules.validation import validate
from .batches import split_batch
from .comm.transfer_order import Program, order_transfers
from .loss import LossFn, LossWeight
from .placement import Layer, checked_layers, cut, find_ties, layer_number
from .processes import torchrun
from .processes.pickling import pickled
from .processes.pool import Pool, current_seed
from .processes.torchrun import TorchrunPool
from .rank import Rank, RankBatch, RankOptions, RankResult
from .recompute import with_recomputation
from .recording.recorder import require_pace
from .weights import MakeOptimizer

T = TypeVar("T")


@dataclass(frozen=True)
class Result:
    loss: float
    trace: Trace
    grads: dict[str, Tensor | None] = field(default_factory=dict, repr=False)  # filled by run_step
    grad_norm: float | None = None  # before clipping, from a step that clips


class Pipeline:
    """Train `layers` under `schedule`, one process a rank.

        with bl.Pipeline(bl.gpt(), bl.gpt_loss, bl.schedule("1f1b", 2, 4), torch.optim.AdamW) as pipeline:
            loss = pipeline.step(*bl.text_batch(8, 32)).loss
            trained = pipeline.state_dict()

    The processes start with the first batch, once that too has been checked, and end with the `with` block.
    They work on copies, so the caller's layers stay as they were; `state_dict` brings the weights back.

    Args:
        layers: Modules that run one after another, as in nn.Sequential. In place of one, a function of no
            arguments may build it; only the rank that holds that layer calls it.
        loss_fn: A function of (output, targets) that returns the mean loss.
        schedule: Gives the number of ranks and of micro-batches, and each rank's order of actions.
        optimizer: A function of a list of parameters, such as `lambda p: torch.optim.AdamW(p, lr=1e-3)`.
            Each rank calls it with its own. Without one, there is no `step`, `update` or `fit`.
        clip: The greatest norm of the whole model's gradient. A larger gradient is scaled down to it.
        cuts: Where each virtual stage begins, and the last ends: [0, 2, 6] gives the first stage two layers
            and the second four. By default the layers are shared out evenly.
        tied: Groups of names that are one weight, such as [("0.weight", "5.weight")]. Only layers given as
            functions need this; among modules, shared weights are found.
        loss_weight: A function of a micro-batch's targets that returns what `loss_fn` divides by. It is
            needed only where that is neither the number of samples nor cross-entropy's own divisor.
        autocast: torch.bfloat16 runs the layers and the loss under torch.autocast.
        recompute: Keep only each chunk's input, and run its forward again before its backward.
        pace: Costs in seconds. Each action is padded to its cost, and `comm` and `bandwidth` emulate a slow
            link, so that the trace times the schedule and not this machine's cores.
        memory: Measure activation bytes, for `trace.peak_bytes`.
        device: "cpu", "cuda", or "auto", which takes GPUs if there is one for each rank.
        timeout: The seconds that one call may take, beyond its paced time. None waits for ever.
    """

    def __init__(
        self,
        layers: Iterable[Layer],
        loss_fn: LossFn,
        schedule: Schedule,
        optimizer: MakeOptimizer | None = None,
        *,
        clip: float | None = None,
        cuts: Sequence[int] | None = None,
        tied: Iterable[Sequence[str]] = (),
        loss_weight: LossWeight | None = None,
        autocast: torch.dtype | None = None,
        recompute: bool = False,
        pace: Costs | None = None,
        memory: bool = False,
        device: str = "auto",
        timeout: float | None = 600,
    ) -> None:
        validate(schedule)
        require_pace(pace)
        require_positive("clip", clip)
        require_positive("timeout", timeout)
        _require_functions(loss_fn, optimizer, loss_weight)
        if autocast not in (None, torch.bfloat16):
            raise ValueError(
                f"autocast must be torch.bfloat16 or None (float16 needs loss scaling); got {autocast!r}."
            )
        self._layers = checked_layers(layers)
        parts = cut(len(self._layers), schedule.virtual_stages, cuts)
        if pace and recompute:
            pace = with_recomputation(pace, schedule.virtual_stages)
        if pace and timeout is not None:
            timeout += simulate(schedule, pace).makespan
        self._options = RankOptions(
            loss_fn=loss_fn,
            loss_weight=loss_weight,
            optimizer=optimizer,
            clip=clip,
            parts=parts,
            ties=find_ties(self._layers, tied, parts, schedule),
            pace=pace,
            recompute=recompute,
            autocast=autocast,
            memory=memory,
            seed=current_seed(),
        )
        self._schedule = schedule
        self._device = device
        self._timeout = timeout
        self._pool: Pool[Rank] | TorchrunPool[Rank] | None = None
        self._closed = False

    def step(self, inputs: Any, targets: Any, lr: float | None = None) -> Result:
        """`backward`, then `update`, in one round trip to the workers."""
        self._require_optimizer()
        return self._run_batch(partial(Rank.step, lr=_as_float(lr)), inputs, targets)

    def backward(self, inputs: Any, targets: Any, scale: float = 1.0) -> Result:
        """Run the schedule on one batch, and add the gradients of `scale` times its loss to those so far."""
        return self._run_batch(Rank.backward, inputs, targets, float(scale))

    def update(self, lr: float | None = None) -> float | None:
        """Clip, step the optimizer and clear the gradients. With `clip`, returns their norm before it."""
        self._require_optimizer()
        norms = self._on_every_rank(partial(Rank.update, lr=_as_float(lr)))
        return norms[0]

    def evaluate(self, inputs: Any, targets: Any) -> Result:
        """Forwards only, in eval mode, keeping no activations."""
        return self._run_batch(Rank.evaluate, inputs, targets)

    def fit(
        self, batches: Iterable[tuple[Any, Any]], accumulate: int = 1, progress: bool = True
    ) -> list[float]:
        """One update for every `accumulate` batches of (inputs, targets). Returns each update's mean loss."""
        self._require_optimizer()
        accumulate = require_count("accumulate", accumulate)
        updates = math.ceil(len(batches) / accumulate) if isinstance(batches, Sized) else None
        remaining = iter(batches)
        losses = []
        with tqdm(total=updates, unit="step", disable=not (progress and torchrun.is_lead())) as bar:
            while group := list(islice(remaining, accumulate)):
                scale = 1 / len(group)
                *earlier, (inputs, targets) = group
                results = [self.backward(x, y, scale) for x, y in earlier]
                results.append(self._run_batch(partial(Rank.step, lr=None), inputs, targets, scale))
                losses.append(scale * sum(result.loss for result in results))
                bar.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
                bar.update()
        return losses

    def grads(self) -> dict[str, Tensor | None]:
        """The gradients so far, named as nn.Sequential(*layers) names them; a tied weight's are summed."""
        total: dict[str, Tensor | None] = {}
        for name, grad in self._gather(lambda rank: rank.weights.grads()):
            earlier = total.get(name)
            if earlier is None:
                total[name] = grad
            elif grad is not None:
                total[name] = earlier.to_dense() + grad
        return total

    def state_dict(self) -> OrderedDict[str, Any]:
        """The whole model's weights and buffers on the CPU, for nn.Sequential(*layers).load_state_dict."""
        return OrderedDict(self._gather(lambda rank: rank.weights.state_dict()))

    def optimizer_state(self) -> dict[str, dict]:
        """The optimizer's state for each parameter, by name, so that it suits any S, v and schedule."""
        return dict(self._gather(lambda rank: rank.weights.optimizer_state()))

    def load_optimizer_state(self, state: dict[str, dict]) -> None:
        """Take up what `optimizer_state` returned, from this pipeline or one that was cut otherwise."""
        self._require_optimizer()
        self._on_every_rank(lambda rank: rank.weights.load_optimizer_state(state))

    def close(self) -> None:
        """End the workers, and with them the weights that they hold."""
        self._closed = True
        if self._pool:
            self._pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _run_batch(
        self, method: Callable[..., RankResult], inputs: Any, targets: Any, scale: float = 1.0
    ) -> Result:
        """Call a method of Rank on every rank, with that rank's part of the batch."""
        schedule = self._schedule
        first = schedule.placement[0]
        last = schedule.placement[schedule.virtual_stages - 1]
        inputs, targets = split_batch(inputs, targets, schedule.microbatches)
        pool = self._started_pool()
        jobs = []
        for rank in pool.local_ranks:
            batch = RankBatch(inputs if rank == first else None, targets if rank == last else None, scale)
            jobs.append(partial(method, batch=batch))
        results = pool.run(jobs, self._timeout, "The batch")
        loss = results[last].loss
        assert loss is not None
        trace = Trace.join((result.trace for result in results), schedule.name)
        return Result(loss, trace, grad_norm=results[last].grad_norm)

    def _on_every_rank(self, job: Callable[[Rank], T]) -> list[T]:
        pool = self._started_pool()
        return pool.run([job for _ in pool.local_ranks], self._timeout, "The argument")

    def _gather(self, job: Callable[[Rank], dict[str, T]]) -> list[tuple[str, T]]:
        """Every rank's named values, in the order of the layers."""
        items = [item for part in self._on_every_rank(job) for item in part.items()]
        return sorted(items, key=lambda item: layer_number(item[0]))

    def _started_pool(self) -> Pool[Rank] | TorchrunPool[Rank]:
        if self._closed:
            raise RuntimeError(
                "This pipeline is closed; call its methods, state_dict too, inside the `with` block."
            )
        if self._pool is None:
            programs = order_transfers(self._schedule, self._options.pace)
            pickled(self._options, "The loss function or the optimizer")  # refused before any process starts
            pool_type = TorchrunPool if torchrun.world_size() else Pool
            self._pool = pool_type(self._schedule.stages, self._device)
            builders = [self._rank_builder(rank, programs[rank]) for rank in self._pool.local_ranks]
            self._pool.build(builders, self._timeout, "A layer")
            self._warn_of_batch_norm()
        return self._pool

    def _rank_builder(self, rank: int, program: Program) -> Callable[[], Rank]:
        """What a worker calls to make its Rank. It holds that rank's layers alone."""
        layers = {}
        for stage, part in enumerate(self._options.parts):
            if self._schedule.placement[stage] == rank:
                layers.update({number: self._layers[number] for number in part})
        return partial(Rank, layers, program, self._options)

    def _warn_of_batch_norm(self) -> None:
        names = [name for found in self._on_every_rank(Rank.batch_norms) for name in found]
        if names:
            warnings.warn(
                f"Layer {names[0]} is a BatchNorm, which trains on one micro-batch at a time, so the "
                "result differs from one process's on the whole batch; LayerNorm and GroupNorm do not.",
                stacklevel=5,
            )

    def _require_optimizer(self) -> None:
        if self._options.optimizer is None:
            raise ValueError("This pipeline has no optimizer; give optimizer=lambda p: torch.optim.AdamW(p).")


def _as_float(lr: float | None) -> float | None:
    return None if lr is None else float(lr)


def _require_functions(loss_fn: object, optimizer: object, loss_weight: object) -> None:
    if not takes(loss_fn, 2) or isinstance(loss_fn, type):
        raise ValueError(
            f"loss_fn must be a function of (output, targets), such as nn.MSELoss(); got {loss_fn!r:.60}."
        )
    if optimizer is not None and not takes(optimizer, 1):
        raise ValueError(
            "optimizer must be a function of the parameters, such as lambda p: torch.optim.AdamW(p), because "
            f"each rank builds its own; got one {type(optimizer).__name__}."
        )
    if loss_weight is not None and not takes(loss_weight, 1):
        raise ValueError(f"loss_weight must be a function of the targets; got {loss_weight!r:.60}.")
