"""What one rank of a pipeline keeps between steps, and how it runs one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ..analysis.costs import Costs
from ..analysis.trace import Trace
from .batches import Pieces
from .chunk import Chunk
from .comm.transfer_order import Step, forwards_only
from .comm.transport import Transport
from .comm.wire import Headers
from .devices import device
from .executor import execute
from .loss import Loss, LossFn
from .placement import Layer, Tie
from .recording.recorder import StepRecorder
from .weights import MakeOptimizer, Weights


@dataclass(frozen=True)
class Settings:
    """What every rank is told."""

    loss_fn: LossFn
    loss_weight: Callable[[Any], Any] | None
    optimizer: MakeOptimizer | None
    parts: list[range]  # the layers of each virtual stage
    ties: list[Tie]
    pace: Costs | None
    recompute: bool
    autocast: torch.dtype | None
    memory: bool
    seed: int


class Rank:
    def __init__(self, layers: dict[int, Layer], steps: list[Step], settings: Settings) -> None:
        self.steps, self.settings = steps, settings
        self.headers = Headers(dist.new_group(backend="gloo"))
        self.weights = Weights(layers, settings.ties, settings.seed, settings.optimizer)
        self.stages = {
            stage: nn.Sequential(*(self.weights.model.get_submodule(str(number)) for number in part))
            for stage, part in enumerate(settings.parts)
            if part[0] in layers
        }
        if isinstance(settings.loss_fn, nn.Module):
            settings.loss_fn.to(device())

    def batch_norms(self) -> list[str]:
        modules = self.weights.model.named_modules()
        return [name for name, module in modules if isinstance(module, nn.modules.batchnorm._BatchNorm)]

    def run(
        self, inputs: Pieces | None, targets: Pieces | None, training: bool, scale: float
    ) -> tuple[float | None, Trace]:
        """One pass over a batch. The rank with the last virtual stage knows the loss."""
        s, last = self.settings, len(self.settings.parts) - 1
        steps = self.steps if training else forwards_only(self.steps)
        loss = Loss(s.loss_fn, targets, s.loss_weight, scale) if targets else None
        model = self.weights.model
        recorder = StepRecorder(s.pace, s.memory, [*model.parameters(), *model.buffers()] if s.memory else ())
        chunks = {
            stage: Chunk(
                layers,
                recorder.hold,
                inputs if stage == 0 else None,
                loss if stage == last else None,
                s.recompute,
                s.autocast,
            )
            for stage, layers in self.stages.items()
        }
        transport = Transport(steps, last, self.headers, recorder)
        if s.pace:  # so that no rank's set-up counts as waiting
            dist.barrier()
        with torch.set_grad_enabled(training), nullcontext() if training else _evaluating(model):
            execute(steps, chunks, transport, recorder)
        return loss.total() if loss else None, recorder.trace()


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """Afterwards each module has its own mode again: a layer that was given in eval mode stays so."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    yield
    for module, mode in modes.items():
        module.training = mode
