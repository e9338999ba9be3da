"""Carry messages between virtual stages, at the places that the plan gives."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ...schedules.actions import Action
from ...schedules.dependencies import Parcel, needs, produces
from ..devices import current_hardware, device
from ..recording.clock import sleep_until
from ..recording.recorder import StepRecorder
from .messages import Message
from .transfer_order import Post, Step
from .wire import HEADER_BYTES, Headers, Layout, as_bytes, from_wire, to_wire

# On the CPU, a payload this small rides inside its header. A message of its own would add a round trip.
INLINE_BYTES = HEADER_BYTES - 1024
AHEAD = 8  # headers whose receive is posted before it is due, so that the sender never waits to be asked


class Header(NamedTuple):
    message: Message  # without its tensors
    layouts: list[Layout]
    sent: float
    arrival: float  # over an emulated link
    inline: list[bytes] | None


@dataclass
class Transfer:
    """One that is under way. Its tensors must stay alive until its handles have been waited for."""

    post: Post
    header: Header
    tensors: list[Tensor]
    payloads: list[Tensor]  # their bytes, unless the header holds those
    handles: list[Any] = field(default_factory=list)


class Transport:
    """One rank's transfers in one step. Payloads use plain, untagged isend and irecv in the default group."""

    def __init__(self, steps: list[Step], last_stage: int, headers: Headers, recorder: StepRecorder) -> None:
        self.last_stage, self.headers, self.recorder = last_stage, headers, recorder
        # gloo cannot send from a GPU, so there tensors travel through the host.
        self.wire_device = device() if current_hardware().backend == "nccl" else torch.device("cpu")
        posts = [step for step in steps if isinstance(step, Post)]
        self.sends = {post.parcel: post for post in posts if post.verb == "send"}
        self.unexpected = deque(post for post in posts if post.verb == "receive")
        self.local: dict[Parcel, Message] = {}
        self.under_way: dict[Parcel, Transfer] = {}
        self.link_free: dict[int, float] = {}
        self._expect_headers(fewer_than=1)

    def give(self, action: Action, message: Message | None) -> None:
        """Take an action's result. Its header leaves now, so that the receiver is ready for the payload."""
        self._expect_headers(fewer_than=AHEAD // 2)  # inside the action, where pacing absorbs it
        parcel = produces(action, self.last_stage)
        if parcel is None or message is None:
            return
        if parcel not in self.sends:
            self.local[parcel] = message
            return
        post, pairs = self.sends[parcel], [to_wire(tensor, self.wire_device) for tensor in message.tensors]
        payloads, layouts = [payload for payload, _ in pairs], [layout for _, layout in pairs]
        size, sent = sum(payload.nbytes for payload in payloads), self.recorder.action_end()
        # A paced payload must not leave before its action has ended, so it never rides with its header.
        small = size <= INLINE_BYTES and self.wire_device.type == "cpu" and not self.recorder.pace
        inline = [as_bytes(payload).numpy().tobytes() for payload in payloads] if small else None
        header = Header(
            message._replace(tensors=[]), layouts, sent, self._arrival(post.peer, sent, size), inline
        )
        self._begin(post, header, payloads).handles += self.headers.send(header, post.peer, post.number)

    def post(self, post: Post) -> None:
        {"send": self._send, "receive": self._receive, "release": self._finish}[post.verb](post)

    def take(self, action: Action) -> Message | None:
        """Wait for what `action` needs, if it needs anything."""
        parcel = needs(action, self.last_stage)
        if parcel is None:
            return None
        if parcel in self.local:
            return self.local.pop(parcel)
        transfer = self._finish(self.under_way[parcel].post)
        post, header, buffers = transfer.post, transfer.header, transfer.tensors
        sleep_until(header.arrival)
        self.recorder.arrived(post.peer, post.action, header.sent, sum(buffer.nbytes for buffer in buffers))
        tensors = [from_wire(buffer, layout, device()) for buffer, layout in zip(buffers, header.layouts)]
        return header.message._replace(tensors=tensors)

    def _send(self, post: Post) -> None:
        transfer = self.under_way[post.parcel]
        transfer.handles += [dist.isend(payload, post.peer) for payload in transfer.payloads]

    def _receive(self, post: Post) -> None:
        self._expect_headers(fewer_than=1)
        header = self.headers.take(post.peer, post.number)
        buffers = [
            torch.empty(shape, dtype=dtype, device=self.wire_device) for shape, _, dtype in header.layouts
        ]
        transfer = self._begin(post, header, buffers)
        transfer.handles += [dist.irecv(payload, post.peer) for payload in transfer.payloads]
        for buffer, data in zip(buffers, header.inline or []):
            as_bytes(buffer).numpy().data[:] = data

    def _begin(self, post: Post, header: Header, tensors: list[Tensor]) -> Transfer:
        for tensor in tensors:
            self.recorder.hold(tensor)
        payloads = [] if header.inline else [as_bytes(tensor) for tensor in tensors if tensor.numel()]
        self.under_way[post.parcel] = Transfer(post, header, tensors, payloads)
        return self.under_way[post.parcel]

    def _finish(self, post: Post) -> Transfer:
        transfer = self.under_way.pop(post.parcel)
        for handle in transfer.handles:
            handle.wait()
        return transfer

    def _expect_headers(self, fewer_than: int) -> None:
        """In bursts, which wake the other ranks' network threads less often than one at a time."""
        if len(self.headers.expected) < fewer_than:
            for _ in range(min(AHEAD, len(self.unexpected))):
                post = self.unexpected.popleft()
                self.headers.expect(post.peer, post.number)

    def _arrival(self, peer: int, sent: float, size: int) -> float:
        """When a link with the pace's latency and bandwidth would deliver this message."""
        link = self.recorder.pace
        if not link or not (link.comm or link.bandwidth):
            return 0.0
        on_the_wire = size / link.bandwidth if link.bandwidth else 0.0
        self.link_free[peer] = max(sent, self.link_free.get(peer, 0.0)) + on_the_wire
        return self.link_free[peer] + link.comm
