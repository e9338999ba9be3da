"""What one rank of a pipeline keeps between steps, and how it runs one. All of this runs in a worker."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
from torch import nn

from ..analysis.costs import Costs
from ..analysis.trace import Trace
from .batches import Microbatches
from .chunk import Chunk
from .comm.headers import HeaderChannel
from .comm.network_threads import let_network_threads_wait
from .comm.transfer_order import Program, forwards_only
from .comm.transport import Transport
from .devices import device
from .executor import execute
from .loss import Loss, LossFn, LossWeight
from .optimizer import MakeOptimizer, MakeScheduler
from .placement import Layer, Tie
from .recompute import RecomputingChunk
from .recording.recorder import StepRecorder
from .weights import Weights


@dataclass(frozen=True)
class RankOptions:
    """What every rank is told once. Pipeline explains each."""

    loss_fn: LossFn
    loss_weight: LossWeight | None
    optimizer: MakeOptimizer | None
    scheduler: MakeScheduler | None
    clip: float | None
    parts: list[range]  # the layers of each virtual stage
    ties: list[Tie]
    pace: Costs | None
    recompute: bool
    autocast: torch.dtype | None
    memory: bool
    seed: int


@dataclass(frozen=True)
class RankBatch:
    """What one rank is sent of a batch."""

    inputs: Microbatches | None  # if it holds the first virtual stage
    targets: Microbatches | None  # if it holds the last
    scale: float  # of the loss's gradient


@dataclass(frozen=True)
class RankResult:
    loss: float | None  # if it holds the last virtual stage
    trace: Trace
    grad_norm: float | None = None


class Rank:
    def __init__(self, layers: dict[int, Layer], program: Program, options: RankOptions) -> None:
        self.program = program
        self.options = options
        self.headers = HeaderChannel()
        let_network_threads_wait()
        self.weights = Weights(layers, options.ties, options.seed, options.optimizer, options.scheduler)
        self.stages = {
            stage: nn.Sequential(*(self.weights.model.get_submodule(str(number)) for number in part))
            for stage, part in enumerate(options.parts)
            if part[0] in layers
        }
        if isinstance(options.loss_fn, nn.Module):
            options.loss_fn.to(device())

    def step(self, batch: RankBatch, lr: float | None) -> RankResult:
        result = self.backward(batch)
        return replace(result, grad_norm=self.update(lr))

    def backward(self, batch: RankBatch) -> RankResult:
        with torch.enable_grad():
            result = self._run(self.program, batch, RecomputingChunk if self.options.recompute else Chunk)
        self.weights.loss += batch.scale * (result.loss or 0)  # ReduceLROnPlateau follows it
        return result

    def update(self, lr: float | None) -> float:
        return self.weights.update(self.options.clip, lr)

    def evaluate(self, batch: RankBatch) -> RankResult:
        with torch.no_grad(), _eval_mode(self.weights.model):
            return self._run(forwards_only(self.program), batch, Chunk)

    def batch_norms(self) -> list[str]:
        modules = self.weights.model.named_modules()
        return [name for name, module in modules if isinstance(module, nn.modules.batchnorm._BatchNorm)]

    def _run(self, program: Program, batch: RankBatch, chunk_type: type[Chunk]) -> RankResult:
        options = self.options
        last_stage = len(options.parts) - 1
        recorder = StepRecorder(options.pace, options.memory, ignore=self.weights.tensors())
        loss = None
        if batch.targets is not None:
            loss = Loss(options.loss_fn, batch.targets, options.loss_weight, batch.scale)
        chunks = {
            stage: chunk_type(
                layers,
                recorder,
                inputs=batch.inputs if stage == 0 else None,
                loss=loss if stage == last_stage else None,
                autocast=options.autocast,
            )
            for stage, layers in self.stages.items()
        }
        transport = Transport(program, last_stage, self.headers, recorder)
        if options.pace:  # so that no rank's set-up counts as waiting
            dist.barrier()
        execute(program, chunks, transport, recorder)
        return RankResult(loss.total() if loss else None, recorder.trace())


@contextmanager
def _eval_mode(model: nn.Module) -> Iterator[None]:
    """Afterwards each module has its own mode again: a layer that was given in eval mode stays so."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    yield
    for module, mode in modes.items():
        module.training = mode
