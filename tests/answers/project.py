"""Answers to the project. Most are the solution with one slip edited into its source."""

import sys

import cloudpickle
import nbformat
import torch
import torch.distributed as dist
from helpers import ROOT

import bubblelab as bl

from . import derived

cloudpickle.register_pickle_by_value(sys.modules[__name__])


def cells(folder="solutions"):
    """The source of the set-up and answer cells."""
    return [
        cell.source
        for cell in nbformat.read(ROOT / folder / "project.ipynb", as_version=4).cells
        if cell.cell_type == "code"
        and (cell.metadata.get("nbgrader", {}).get("solution") or "setup" in cell.metadata.get("tags", ()))
    ]


def notebook(*edits, folder="solutions"):
    """The notebook's names, after each (old, new) edit of its source."""
    source = "\n".join(cells(folder))
    for old, new in edits:
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    names = {"__name__": "__main__", "In": [source]}
    exec(source, names)
    return names


def edited(name, *edits):
    return derived(lambda _: notebook(*edits)[name])


def slips(name, *rows):
    return [(edited(name, (old, new)), words) for old, new, words in rows]


def with_sends_waited_for_last(program):
    """`program` is the expression that the step passes to `execute`."""
    postponed = (
        f"program = {program}\n"
        "    late = [('wait', action) for verb, action in program if verb == 'send']\n"
        "    return execute([each for each in program if each not in late] + late, job)"
    )
    return f"return execute({program}, job)", postponed


NO_SWAP = ("for i in range(len(program) - 2):", "for i in []:")
RING = "in_one_order(rows, dist.get_rank(), ranks * job.chunks)"
SPLITS = "inputs.tensor_split(job.microbatches)\n    targets = job.targets.tensor_split("
WAIT = "handles.pop(action).wait()"
GPIPE = '[(rank, kind, m) for kind in "FB" for m in range(job.microbatches)]'

ONE_HANDLE = """class Latest(dict):
        def __setitem__(self, action, handle):
            self.clear()
            self.update({action: handle})
    handles = Latest()"""
WRONG = {
    "Stage": slips(
        "Stage",
        ("if not self.first:", "if True:", "integers have no gradient"),
        ("if not self.first:", "if False:", "require a gradient before"),
        ("return y.detach()", "return y", "still attached"),
        ("weight * bl.gpt_loss", "bl.gpt_loss", "`weight` times"),
        ("self.held.pop(m)", "self.held[m]", "must remove its own"),
        ("y.backward(grad)", "y.sum().backward()", "start from `grad`"),
        (
            "y.backward(grad)\n        return x.grad",
            "return None if self.first else torch.autograd.grad(y, x, grad)[0]",
            "have no `.grad`",
        ),
        ("y = self.layers(x)", "y = self.layers(x).view(7)", "(?s)invalid for input(?!.*tokens)"),
    ),
    "naive_step": slips(
        "naive_step",
        ("len(inputs[m]) / len(job.inputs)", "1 / job.microbatches", "share of the rows"),
        (SPLITS, SPLITS.replace("tensor_split", "chunk"), "Do you use `tensor_split`"),
        ("width, device=", "width, dtype=torch.float32, device=", "activations' dtype"),
        ("*inputs[m].shape", "*inputs[-1].shape", "rows of that micro-batch"),
        (WAIT, "handles[action].wait()", "Memory grows with M"),
        ("handles = {}", ONE_HANDLE, "late_waits=True"),
        ("isend(results.pop(action)", "isend(results[action]", "a result that has been sent"),
        (WAIT, "action in results and handles.pop(action).wait()", "never called wait.. on its isend"),
        (WAIT, f"handles[action].wait(); {WAIT}", "waits twice"),
        (".contiguous(), target)", ".contiguous(), target, tag=m + 1)", "NCCL ignores tags"),
        (".contiguous(), target)", ".mT.contiguous().mT, target)", "not contiguous"),
        ("loss += result", "loss = result", "sum of its micro-batches"),
        ("with job.recorder.action(k, kind, m):", "if True:", "recorded no action"),
    ),
    "gpipe_step": slips(
        "gpipe_step",
        (GPIPE, '[(rank, kind, m) for m in range(job.microbatches) for kind in "FB"]', "all the forwards"),
        ("return execute(add_messages(actions, dist", "execute(add_messages(actions, dist", "returned None"),
    ),
    "train": slips(
        "train",
        ("optimizer.zero_grad()", "pass", "Zero the gradients"),
        ("optimizer.step()", "pass", "first update is wrong"),
        (
            "targets, microbatches, chunks)",
            "targets, microbatches)",
            "a Job with microbatches=2 and chunks=1",
        ),
        ("step = step or gpipe_step", "step = gpipe_step", "never called it"),
        ("AdamW(mine.parameters()", "AdamW(mine[0].parameters()", "(?s)chunks=2.*all its stages"),
    ),
    "one_f_one_b_step": [
        (edited("one_f_one_b_step", NO_SWAP), "(?s)A deadlock.*send to rank 1, posted after 0F1.*cross"),
        (
            edited("one_f_one_b_step", NO_SWAP, with_sends_waited_for_last("program")),
            "ran on gloo, but on the strict link",
        ),
        (
            edited("one_f_one_b_step", with_sends_waited_for_last("program")),
            "Memory grows with M",
        ),
        *slips(
            "one_f_one_b_step",
            ("min(ranks - 1 - rank,", "min(ranks,", "Warm up with one forward"),
            ('== ("send", "B", "recv", "F")', '== ("send", "F", "recv", "B")', "is sent too late"),
        ),
    ],
    "interleaved_step": [
        (edited("interleaved_step", with_sends_waited_for_last(RING)), "Memory grows"),
        *slips(
            "interleaved_step",
            (RING, "add_messages(rows[dist.get_rank()], ranks * job.chunks)", "(?s)A deadlock.*On a ring"),
            ('(end[source], 0, source, "recv")', '(start[action], 0, source, "recv")', "deadlock"),
            ('(start[action], 1, source, "wait")', '(start[action], 3, source, "wait")', "waited for 0F0"),
            ("+ 2 * later", "+ 2 * later + 1", "after a warm-up of.*For v = 1"),
            (
                "range(rank, ranks * chunks, ranks)",
                "range(rank * chunks, (rank + 1) * chunks)",
                "stage k lives on rank k % 2",
            ),
        ),
    ],
}


class StageByGrad:
    """Asks autograd for the gradients, and adds them up itself."""

    def __init__(self, layers, index, count):
        self.layers = torch.nn.Sequential(
            *layers[index * len(layers) // count : (index + 1) * len(layers) // count]
        )
        self.last = index == count - 1
        self.graphs = {}

    def forward(self, m, x, targets, weight):
        x = x.clone().requires_grad_(x.is_floating_point())
        y = bl.gpt_loss(self.layers(x), targets) * weight if self.last else self.layers(x)
        self.graphs[m] = x, y
        return y.detach().clone()

    def backward(self, m, grad):
        x, y = self.graphs.pop(m)
        parameters = list(self.layers.parameters())
        grads = torch.autograd.grad(y, parameters + ([x] if x.requires_grad else []), grad)
        for parameter, part in zip(parameters, grads):
            parameter.grad = part if parameter.grad is None else parameter.grad + part
        return grads[-1] if x.requires_grad else None


@derived
def one_f_one_b_in_batches(names):
    """Megatron-LM's way, with no program: crossing messages are posted together."""
    my_stages = names["my_stages"]

    def step(job):
        rank = dist.get_rank()
        stage = my_stages(job.layers, 1)[rank]
        inputs = job.inputs.tensor_split(job.microbatches)
        targets = job.targets.tensor_split(job.microbatches)
        lag = dist.get_world_size() - rank - 0.5
        actions = [(kind, m) for kind in "FB" for m in range(job.microbatches)]
        operations = []
        loss = 0

        def exchange():
            for handle in dist.batch_isend_irecv(operations) if operations else []:
                handle.wait()
            operations.clear()

        for kind, m in sorted(actions, key=lambda action: action[1] + lag * (action[0] == "B")):
            hop = 1 if kind == "F" else -1
            received = inputs[m] if kind == "F" else None
            if 0 <= rank - hop < dist.get_world_size():
                received = torch.empty(*inputs[m].shape, job.layers[0].tokens.embedding_dim)
                operations.append(dist.P2POp(dist.irecv, received, rank - hop))
            exchange()
            with job.recorder.action(rank, kind, m):
                if kind == "F":
                    result = stage.forward(m, received, targets[m], len(inputs[m]) / len(job.inputs))
                else:
                    result = stage.backward(m, received)
            if 0 <= rank + hop < dist.get_world_size():
                operations.append(dist.P2POp(dist.isend, result, rank + hop))
            elif kind == "F":
                loss += result
        exchange()
        return loss

    return step


BLOCKING = [
    ("handles[action] = dist.irecv(", "dist.recv("),
    ("handles[action] = dist.isend(", "dist.send("),
    (WAIT, "pass"),
]
BACKWARDS_REVERSED = (
    '[(rank, "F", m) for m in range(job.microbatches)]'
    ' + [(rank, "B", m) for m in reversed(range(job.microbatches))]'
)
RIGHT = {
    "Stage": [StageByGrad],
    "naive_step": [edited("naive_step", *BLOCKING)],
    "gpipe_step": [edited("gpipe_step", (GPIPE, BACKWARDS_REVERSED))],
    "train": [edited("train", ("AdamW(mine.parameters()", "AdamW(nn.ModuleList(layers).parameters()"))],
    "one_f_one_b_step": [one_f_one_b_in_batches],
    "interleaved_step": [edited("interleaved_step", ('(1 if action[1] == "F" else 2)', "1"), *BLOCKING)],
}
