"""A model cut across processes that stay alive from step to step."""

import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence, Sized
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from operator import attrgetter
from typing import Any, Self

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
from .comm.transfer_order import plan
from .loss import LossFn
from .placement import Layer, checked_layers, cut, find_ties, layer_number
from .processes import torchrun
from .processes.pickling import ship
from .processes.pool import Workers, seed
from .rank import Rank, Settings
from .recording.recorder import require_pace
from .weights import MakeOptimizer


@dataclass(frozen=True)
class Result:
    loss: float
    trace: Trace
    grads: dict[str, Tensor | None] = field(default_factory=dict, repr=False)  # filled by run_step
    grad_norm: float | None = None  # before clipping, from a step that clips


class Pipeline:
    """Train `layers` under `schedule`, one process a rank. Use it in a `with` block; see docs/api.md.

    The processes start with the first batch, once that too has been checked. They work on copies, so the
    caller's layers stay as they were; `state_dict` brings the trained weights back.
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
        loss_weight: Callable[[Any], Any] | None = None,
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
        ties = find_ties(self._layers, tied, parts, schedule)
        if pace and recompute:
            pace = _with_recomputation(pace, schedule.virtual_stages)
        self._settings = Settings(
            loss_fn, loss_weight, optimizer, parts, ties, pace, recompute, autocast, memory, seed()
        )
        self._timeout = timeout and timeout + (simulate(schedule, pace).makespan if pace else 0)
        self._schedule, self._clip, self._device = schedule, clip, device
        self._workers: Workers | torchrun.Joined | None = None
        self._closed = False

    def step(self, inputs: Any, targets: Any, lr: float | None = None) -> Result:
        """`backward`, then `update`."""
        self._require_optimizer()
        result = self.backward(inputs, targets)
        return replace(result, grad_norm=self.update(lr))

    def backward(self, inputs: Any, targets: Any, scale: float = 1.0) -> Result:
        """Run the schedule on one batch, and add the gradients of `scale` times its loss to those so far."""
        return self._pass(inputs, targets, True, float(scale))

    def update(self, lr: float | None = None) -> float | None:
        """Clip, step the optimizer and clear the gradients. With `clip`, returns their norm before it."""
        self._require_optimizer()
        return self._ask("weights.update", self._clip, lr if lr is None else float(lr))[0]

    def evaluate(self, inputs: Any, targets: Any) -> Result:
        """Forwards only, in eval mode, keeping no activations."""
        return self._pass(inputs, targets, False, 1.0)

    def fit(
        self, batches: Iterable[tuple[Any, Any]], accumulate: int = 1, progress: bool = True
    ) -> list[float]:
        """One update for every `accumulate` batches of (inputs, targets). Returns each update's mean loss."""
        self._require_optimizer()
        accumulate = require_count("accumulate", accumulate)
        total = -(-len(batches) // accumulate) if isinstance(batches, Sized) else None
        remaining, losses = iter(batches), []
        with tqdm(total=total, unit="step", disable=not (progress and torchrun.is_lead())) as bar:
            while group := list(islice(remaining, accumulate)):
                scale = 1 / len(group)
                losses.append(scale * sum(self.backward(x, y, scale).loss for x, y in group))
                self.update()
                bar.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
                bar.update()
        return losses

    def grads(self) -> dict[str, Tensor | None]:
        """The gradients so far, named as nn.Sequential(*layers) names them; a tied weight's are summed."""
        total: dict[str, Tensor | None] = {}
        for name, grad in self._gather("weights.grads"):
            earlier = total.get(name)
            total[name] = earlier if grad is None else grad if earlier is None else earlier.to_dense() + grad
        return total

    def state_dict(self) -> OrderedDict[str, Any]:
        """The whole model's weights and buffers on the CPU, for nn.Sequential(*layers).load_state_dict."""
        return OrderedDict(self._gather("weights.state"))

    def optimizer_state(self) -> dict[str, dict]:
        """The optimizer's state for each parameter, by name, so that it suits any S, v and schedule."""
        return dict(self._gather("weights.optimizer_state"))

    def load_optimizer_state(self, state: dict[str, dict]) -> None:
        self._require_optimizer()
        self._ask("weights.load_optimizer_state", state)

    def close(self) -> None:
        self._closed = True
        if self._workers:
            self._workers.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _pass(self, inputs: Any, targets: Any, training: bool, scale: float) -> Result:
        schedule = self._schedule
        first, last = schedule.placement[0], schedule.placement[schedule.virtual_stages - 1]
        x, y = split_batch(inputs, targets, schedule.microbatches)
        results = self._each(
            "run", lambda r: (x if r == first else None, y if r == last else None, training, scale)
        )
        return Result(results[last][0], Trace.join((trace for _, trace in results), schedule.name))

    def _gather(self, method: str) -> list[tuple[str, Any]]:
        items = [item for part in self._ask(method) for item in part.items()]
        return sorted(items, key=lambda item: layer_number(item[0]))

    def _ask(self, method: str, *arguments: Any) -> list[Any]:
        return self._each(method, lambda rank: arguments)

    def _each(self, method: str, arguments: Callable[[int], tuple]) -> list[Any]:
        if self._closed:
            raise RuntimeError(
                "This pipeline is closed; call its methods, state_dict too, inside the `with` block."
            )
        workers = self._workers or self._start()
        jobs = [ship(partial(_call, method, arguments(rank)), "The batch") for rank in workers.local_ranks]
        return workers.run(jobs, self._timeout)

    def _start(self) -> Workers | torchrun.Joined:
        schedule, settings = self._schedule, self._settings
        plans = plan(schedule, settings.pace)
        ship(settings, "The loss function or the optimizer")

        def job(rank: int) -> bytes:
            mine = [part for stage, part in enumerate(settings.parts) if schedule.placement[stage] == rank]
            layers = {number: self._layers[number] for part in mine for number in part}
            return ship(partial(_build, layers, plans[rank], settings), "A layer")

        self._workers = (torchrun.Joined if torchrun.world_size() else Workers)(schedule.stages, self._device)
        names = self._workers.run(map(job, self._workers.local_ranks), self._timeout)
        if batch_norms := [name for each in names for name in each]:
            warnings.warn(
                f"Layer {batch_norms[0]} is a BatchNorm, which trains on one micro-batch at a time, so the "
                "result differs from one process's on the whole batch; LayerNorm and GroupNorm do not.",
                stacklevel=5,
            )
        return self._workers

    def _require_optimizer(self) -> None:
        if self._settings.optimizer is None:
            raise ValueError("This pipeline has no optimizer; give optimizer=lambda p: torch.optim.AdamW(p).")


def _require_functions(loss_fn: Any, optimizer: Any, loss_weight: Any) -> None:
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


def _with_recomputation(pace: Costs, virtual_stages: int) -> Costs:
    """A backward that starts by running the forward again lasts that much longer."""
    costs = pace.durations(virtual_stages)
    return replace(pace, backward=[f + b for f, b in zip(costs["F"], costs["B"])], weight=costs["W"])


def _build(layers: dict[int, Layer], steps: list, settings: Settings, state: dict[str, Any]) -> list[str]:
    state["rank"] = Rank(layers, steps, settings)
    return state["rank"].batch_norms()


def _call(method: str, arguments: tuple, state: dict[str, Any]) -> Any:
    return attrgetter(method)(state["rank"])(*arguments)
