"""Carry messages between virtual stages.

A message leaves its outbox, and is received, at the places that the rank's program gives. Between two virtual
stages of one rank it goes straight to the inbox. On the CPU, a payload that was small in the step before
travels inside its header, as in MPI's eager protocol: one trip in place of three.
"""

import pickle
from functools import lru_cache
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ...schedules.actions import Action
from ...schedules.dependencies import MessageId, needs, produces
from ..host.devices import current_hardware, device
from ..recording.clock import sleep_until
from ..recording.recorder import StepRecorder
from ..shipping.containers import as_bytes
from .channel import Channel, Expected
from .messages import Message
from .transfer_order import Post, Program

EMPTY = Message([], (), b"", ())  # what a rank sends once the step has failed
EAGER_BYTES = 2**22  # for all of a step's messages across one cut, since their room is set aside at once
Handle = dist.Work | None  # as isend and irecv return it
# A tensor's shape, strides and dtype, and whether it is on the CPU, as a PackedSequence's sizes must be even
# beside a GPU. The strides are kept, since the next layer's `view` may depend on them.
Spec = tuple[tuple[int, ...], tuple[int, ...], torch.dtype, bool]


class Header(NamedTuple):
    """Travels ahead of each payload, and tells its receiver what to allocate."""

    description: bytes  # of the message, and of each of its tensors
    sent: float
    arrival: float  # over an emulated link
    inside: list[bytearray]  # the tensors' bytes, if they travel here


class Outgoing(NamedTuple):
    payloads: list[Tensor]  # must stay alive until the handles have been waited for
    handles: list[Handle]


class Incoming(NamedTuple):
    header: Header
    buffers: list[Tensor]
    handles: list[Handle]


class Transport:
    """One rank's transfers in one step. Payloads use plain, untagged isend and irecv in the default group."""

    def __init__(
        self,
        program: Program,
        last_stage: int,
        channel: Channel,
        recorder: StepRecorder,
        sizes: dict[int, int] | None,
    ) -> None:
        """`sizes` has each transfer's bytes in the step before, and is left with those of this one."""
        self.sizes = {} if sizes is None else sizes
        self.last_stage = last_stage
        self.channel = channel
        self.recorder = recorder
        # gloo cannot send from a GPU, so there tensors travel through the host.
        self.wire_device = device() if current_hardware().backend == "nccl" else torch.device("cpu")
        self.outbox: dict[MessageId, Outgoing] = {}
        self.incoming: dict[MessageId, Incoming] = {}
        self.inbox: dict[MessageId, Message] = {}
        self.link_free: dict[int, float] = {}  # by peer, when the emulated link to it will be free
        self.abandoned = False  # an action has failed, here or on a rank that this one has heard from
        posts = [each for each in program if isinstance(each, Post)]
        most = EAGER_BYTES / (1 + max((post.action.microbatch for post in posts), default=0))
        self.small = {number: size for number, size in self.sizes.items() if size <= most}
        self.sends = {post.message: post for post in posts if post.verb == "send"}
        self.recvs = {post.message: post for post in posts if post.verb == "recv"}
        self.headers: dict[int, Expected] = {}

    def recv_forward(self, stage: int, microbatch: int) -> Message | None:
        """The activation from the stage before. The first stage has none."""
        return None if stage == 0 else self.inbox.pop(MessageId(stage, "forward", microbatch))

    def recv_backward(self, stage: int, microbatch: int) -> Message | None:
        """The gradient from the stage after. The last stage has none."""
        return None if stage == self.last_stage else self.inbox.pop(MessageId(stage, "backward", microbatch))

    def send_forward(self, stage: int, microbatch: int, activation: Message | None) -> None:
        if activation is not None:
            self._send(MessageId(stage + 1, "forward", microbatch), activation)

    def send_backward(self, stage: int, microbatch: int, input_grad: Message) -> None:
        if stage > 0:
            self._send(MessageId(stage - 1, "backward", microbatch), input_grad)

    def post(self, post: Post) -> None:
        if post.verb == "recv" and not self.headers:  # not sooner, or the first forward would wait for this
            for recv in self.recvs.values():
                room = self.small.get(recv.number, 0)
                self.headers[recv.number] = self.channel.expect(self._process(recv.peer), recv.number, room)
        match post.verb:
            case "send":
                payloads, handles = self.outbox[post.message]
                handles += [dist.isend(data, self._process(post.peer)) for data in _bytes_of(payloads)]
            case "recv" if post.number not in self.small:  # a small one is read when it is needed
                self.incoming[post.message] = self._recv(post)
            case "release":
                _wait(self.outbox[post.message].handles)
                del self.outbox[post.message]

    def wait_for_input(self, action: Action) -> None:
        """If another rank sends what `action` needs, wait until that is in the inbox."""
        needed = needs(action, self.last_stage)
        if needed not in self.recvs:
            return
        post = self.recvs.pop(needed)
        header, buffers, handles = (
            self._recv(post) if post.number in self.small else self.incoming.pop(needed)
        )
        _wait(handles)
        sleep_until(header.arrival)
        self.recorder.arrived(post.peer, post.action, header.sent, _size(buffers))
        rest, specs = _read(header.description)
        tensors = [each.cpu() if is_cpu else each.to(device()) for each, (*_, is_cpu) in zip(buffers, specs)]
        self.inbox[needed] = Message(tensors, *rest)
        self.abandoned |= self.inbox[needed].structure == EMPTY.structure

    def abandon(self, action: Action) -> None:
        """In place of `action`: let go of its input, and send an empty result."""
        self.abandoned = True
        self.inbox.clear()
        result = produces(action, self.last_stage)
        if result in self.sends and result not in self.outbox:
            self._send(result, EMPTY)

    def _send(self, name: MessageId, message: Message) -> None:
        """The header leaves now, so that the receiver is ready for the payload."""
        if name not in self.sends:
            self.inbox[name] = message
            return
        post = self.sends[name]
        payloads = [_without_gaps(tensor).to(self.wire_device) for tensor in message.tensors]
        specs = tuple((p.shape, p.stride(), p.dtype, own.is_cpu) for p, own in zip(payloads, message.tensors))
        for payload in payloads:
            self.recorder.hold(payload)
        sent = self.recorder.action_end()
        arrival = self._emulated_arrival(post, sent, _size(payloads))
        self.sizes[post.number] = _size(payloads)
        inside = []
        if post.number in self.small:
            inside, payloads = [bytearray(data.numpy().data) for data in _bytes_of(payloads)], []
        header = Header(_describe(message[1:], specs), sent, arrival, inside)
        room = self.small.get(post.number, 0)
        handles = self.channel.send(tuple(header), self._process(post.peer), post.number, room)
        self.outbox[name] = Outgoing(payloads, list(handles))

    def _recv(self, post: Post) -> Incoming:
        """Wait for the header, and start to receive its tensors."""
        header = Header(*self.channel.recv(self.headers.pop(post.number)))
        _, specs = _read(header.description)
        buffers = [self._allocate(shape, strides, dtype) for shape, strides, dtype, _ in specs]
        self.sizes[post.number] = _size(buffers)
        if post.number not in self.small:
            handles = [dist.irecv(data, self._process(post.peer)) for data in _bytes_of(buffers)]
            return Incoming(header, buffers, handles)
        for data, inside in zip(_bytes_of(buffers), header.inside):
            data.numpy().data[:] = inside
        return Incoming(header, buffers, [])

    def _process(self, peer: int) -> int:
        """With replicas, a rank of this pipeline has another number in the default group."""
        return self.channel.grid.process(peer)

    def _allocate(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        buffer = torch.empty_strided(shape, strides, dtype=dtype, device=self.wire_device)
        self.recorder.hold(buffer)
        return buffer

    def _emulated_arrival(self, send: Post, sent: float, size: int) -> float:
        """When a link with the pace's latency and bandwidth would deliver this message."""
        link, peer = send.link, send.peer
        if not self.recorder.pace or not (link.latency or link.bandwidth):
            return 0.0
        self.link_free[peer] = max(sent, self.link_free.get(peer, 0.0)) + link.wire_time(size)
        return self.link_free[peer] + link.latency


# Most messages are described as the one before was, and pickling would take longer than sending them.
@lru_cache(maxsize=64)
def _describe(rest: tuple, specs: tuple[Spec, ...]) -> bytes:
    return pickle.dumps((rest, specs))


@lru_cache(maxsize=64)
def _read(description: bytes) -> tuple[tuple, tuple[Spec, ...]]:
    return pickle.loads(description)


def _without_gaps(tensor: Tensor) -> Tensor:
    """A slice or an expanded tensor is copied. One whose dimensions are only in another order is not."""
    if not tensor.is_contiguous():
        outermost_first = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
        tensor = tensor if tensor.permute(outermost_first).is_contiguous() else tensor.clone()
    return tensor.resolve_conj().resolve_neg()


def _bytes_of(tensors: list[Tensor]) -> list[Tensor]:
    return [as_bytes(tensor) for tensor in tensors if tensor.numel() > 0]


def _size(tensors: list[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def _wait(handles: list[Handle]) -> None:
    for handle in handles:
        if handle is not None:
            handle.wait()
