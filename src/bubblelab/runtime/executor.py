"""Run one rank's part of a step. Any schedule is this one loop."""

from collections.abc import Mapping

from ..schedules.actions import Action
from .chunk import Chunk
from .comm.transfer_order import Post, Program
from .comm.transport import Transport
from .processes.failures import Failure
from .recording.recorder import Recorder


def execute(
    program: Program, chunks: Mapping[int, Chunk], transport: Transport, recorder: Recorder
) -> Failure | None:
    """After an error the messages still go round, empty, so that every rank ends with its weights."""
    failure = None
    for instruction in program:
        if isinstance(instruction, Post):
            transport.post(instruction)
            continue
        transport.wait_for_input(instruction)
        if transport.abandoned:
            transport.abandon(instruction)
            continue
        try:
            with recorder.action(*instruction):
                run_action(instruction, chunks[instruction.stage], transport)
        except Exception as error:
            failure = Failure.of(error)
            transport.abandon(instruction)
    return failure


def run_action(action: Action, chunk: Chunk, transport: Transport) -> None:
    stage, kind, microbatch = action
    match kind:
        case "F":
            received = transport.recv_forward(stage, microbatch)
            output = chunk.forward(microbatch, received)
            transport.send_forward(stage, microbatch, output)
        case "B":
            output_grad = transport.recv_backward(stage, microbatch)
            input_grad = chunk.backward(microbatch, output_grad)
            transport.send_backward(stage, microbatch, input_grad)
        case "I":
            output_grad = transport.recv_backward(stage, microbatch)
            input_grad = chunk.backward_input(microbatch, output_grad)
            transport.send_backward(stage, microbatch, input_grad)
        case "W":
            chunk.backward_weight(microbatch)
