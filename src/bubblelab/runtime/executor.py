"""Run one rank's part of a step. Any schedule is this one loop."""

from collections.abc import Mapping

from ..schedules.actions import Action
from .chunk import Chunk
from .comm.transfer_order import Post, Program
from .comm.transport import Transport
from .recording.recorder import Recorder


def execute(program: Program, chunks: Mapping[int, Chunk], transport: Transport, recorder: Recorder) -> None:
    for instruction in program:
        if isinstance(instruction, Post):
            transport.post(instruction)
        else:
            transport.wait_for_input(instruction)
            with recorder.action(*instruction):
                run_action(instruction, chunks[instruction.stage], transport)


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
