"""Run one rank's part of a step. Any schedule is this one loop."""

from collections.abc import Mapping

from .chunk import Chunk
from .comm.transfer_order import Post, Step
from .comm.transport import Transport
from .recording.recorder import Recorder


def execute(steps: list[Step], chunks: Mapping[int, Chunk], transport: Transport, recorder: Recorder) -> None:
    for step in steps:
        if isinstance(step, Post):
            transport.post(step)
            continue
        chunk, message = chunks[step.stage], transport.take(step)
        with recorder.action(*step):
            match step.kind:
                case "F":
                    message = chunk.forward(step.microbatch, message)
                case "B":
                    message = chunk.backward(step.microbatch, message)
                case "I":
                    message = chunk.backward_input(step.microbatch, message)
                case "W":
                    chunk.backward_weight(step.microbatch)
            transport.give(step, message)
            del message
