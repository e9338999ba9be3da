"""What a check puts in the place of earlier code that does not work yet.

They behave like a stage and an executor from outside, and are no model for either: the stage computes
everything twice, and the executor sends only labels and gets its gradients from the whole model.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.distributed_c10d import broadcast

from ....models.gpt import gpt_loss
from ....runtime.recording.recorder import Recorder
from ....schedules.actions import Action
from ...exercise import Wrong

VERBS = ("run", "send", "recv", "wait")


class Job(NamedTuple):
    """The same fields as the notebook's."""

    layers: list[nn.Module]
    inputs: Tensor
    targets: Tensor
    microbatches: int
    chunks: int
    recorder: Recorder


def share(layers: list[nn.Module], index: int, count: int) -> nn.Sequential:
    return nn.Sequential(*layers[index * len(layers) // count : (index + 1) * len(layers) // count])


class RecomputingStage:
    def __init__(self, layers: list[nn.Module], index: int, count: int) -> None:
        self.layers = share(layers, index, count)
        self.first = index == 0
        self.last = index == count - 1
        self.held: dict[int, tuple[Tensor, Tensor, float]] = {}

    def _output(self, x: Tensor, targets: Tensor, weight: float) -> Tensor:
        return weight * gpt_loss(self.layers(x), targets) if self.last else self.layers(x)

    @torch.no_grad()
    def forward(self, m: int, x: Tensor, targets: Tensor, weight: float) -> Tensor:
        self.held[m] = x, targets, weight
        return self._output(x, targets, weight)

    def backward(self, m: int, grad: Tensor | None) -> Tensor | None:
        x, targets, weight = self.held.pop(m)
        offset = torch.zeros_like(x, requires_grad=not self.first)
        output = self._output(x + offset, targets, weight)
        (output if grad is None else output * grad).sum().backward()
        return offset.grad


def whole_model_step(job: Job) -> float | None:
    """Leave this rank's layers with the gradients of a step, by running the whole model on every rank."""
    rank = dist.get_rank()
    ranks = dist.get_world_size()
    count = ranks * job.chunks
    mine: list[nn.Parameter] = []
    for index in range(count):
        for parameter in share(job.layers, index, count).parameters():
            broadcast(parameter.data, index % ranks)
            if index % ranks == rank:
                mine.append(parameter)
    loss = gpt_loss(nn.Sequential(*job.layers)(job.inputs), job.targets)
    loss.backward(inputs=mine)
    return loss.item() if rank == ranks - 1 else None


def execute_with_labels(program: Iterable[tuple[str, Action]], job: Job) -> float | None:
    """Run a program, with each message a label that says whose result it is."""
    loss = whole_model_step(job)
    executor = _LabelExecutor(job)
    for instruction in program:
        match instruction:
            case (verb, (int(stage), "F" | "B" as kind, int(m))) if verb in VERBS:
                getattr(executor, verb)(Action(stage, kind, m))
            case _:
                raise Wrong(f"An instruction looks like ('run', (0, 'F', 0)); got {instruction!r:.60}.")
    return loss


class _LabelExecutor:
    """One method for each verb."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.rank = dist.get_rank()
        self.ranks = dist.get_world_size()
        self.count = self.ranks * job.chunks
        self.here: set[Action] = set()  # whose results this rank has
        self.under_way: dict[Action, tuple[dist.Work | None, Tensor]] = {}

    def run(self, action: Action) -> None:
        stage, kind, m = action
        if stage not in range(self.rank, self.count, self.ranks) or m not in range(self.job.microbatches):
            raise Wrong(f"Rank {self.rank} runs {action}, which is not one of its actions.")
        if kind == "B" and Action(stage, "F", m) not in self.here:
            raise Wrong(f"Rank {self.rank} runs {action} before its forward.")
        needed = Action(stage - _hop(action), kind, m)
        if 0 <= needed.stage < self.count and needed not in self.here:
            raise Wrong(f"Rank {self.rank} runs {action} before it has received and waited for {needed}.")
        with self.job.recorder.action(*action):
            self.here.add(action)

    def send(self, action: Action) -> None:
        if action not in self.here:
            raise Wrong(f"Rank {self.rank} sends the result of {action} before it has run that action.")
        if not 0 <= action.stage + _hop(action) < self.count:
            raise Wrong(f"Rank {self.rank} sends the result of {action}, which no stage needs.")
        label = _label(action)
        self.under_way[action] = dist.isend(label, (action.stage + _hop(action)) % self.ranks), label

    def recv(self, action: Action) -> None:
        if action.stage + _hop(action) not in range(self.rank, self.count, self.ranks):
            raise Wrong(
                f"Rank {self.rank} receives the result of {action}, which none of its stages needs. "
                f"Of the {self.count} stages, stage k lives on rank k % {self.ranks}."
            )
        label = torch.zeros_like(_label(action))
        self.under_way[action] = dist.irecv(label, action.stage % self.ranks), label

    def wait(self, action: Action) -> None:
        handle, label = self.under_way.pop(action, (None, _label(action)))
        if handle is None:
            raise Wrong(f"Rank {self.rank} waits for the message of {action}, which is not under way there.")
        handle.wait()
        stage, is_backward, m = label.tolist()
        if (came := Action(stage, "FB"[is_backward], m)) != action:
            raise Wrong(
                f"Rank {self.rank} expected the result of {action} and got that of {came}. Only their order "
                "matches messages, so both ranks must post them in the same order."
            )
        self.here.add(action)


def with_late_waits(actions: Iterable[tuple[int, str, int]], count: int) -> list[tuple[str, tuple]]:
    """As `add_messages`, but a send is waited for only when the next action has run."""
    program: list[tuple[str, tuple]] = []
    put_off: list[tuple[str, tuple]] = []
    for action in actions:
        stage, kind, m = action
        hop = _hop(Action(stage, kind, m))
        if 0 <= stage - hop < count:
            program += [(verb, (stage - hop, kind, m)) for verb in ("recv", "wait")]
        program += [("run", action), *put_off]
        put_off = []
        if 0 <= stage + hop < count:
            program.append(("send", action))
            put_off = [("wait", action)]
    return program + put_off


def _hop(action: Action) -> int:
    return 1 if action.kind == "F" else -1


def _label(action: Action) -> Tensor:
    return torch.tensor([action.stage, action.kind == "B", action.microbatch])
