"""The project's closing cells. They run the learner's own code, with no stand-ins."""

import ast
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import bubblelab as bl

from ....analysis.costs import Costs
from ....tables import table
from ...checking.attempt import Attempt, sendable
from ...digests import digest
from ...exercise import Wrong, is_stub
from ...statements import Statement, statements_of
from .. import rewards
from .checks import GPIPE, INTERLEAVED, NAIVE, ONE_F_ONE_B, draw_losses, trained
from .trial import Size

Namespace = Mapping[str, Any]  # the notebook's globals()

STEPS = {
    "naive_step": NAIVE,
    "gpipe_step": GPIPE,
    "one_f_one_b_step": ONE_F_ONE_B,
    "interleaved_step": INTERLEAVED,
}
TIMEOUT = 60  # seconds
PACE = Costs(forward=0.1, backward=0.2)  # seconds: slow, so that the cost of messages is small beside it
STAMP = "# Written by the project's notebook, which replaces this file only while it is unchanged: "
MAIN = """def main():
    steps = {
        "naive": naive_step,
        "gpipe": gpipe_step,
        "1f1b": one_f_one_b_step,
        "interleaved": interleaved_step,
    }
    parser = argparse.ArgumentParser(description="Train a GPT on a pipeline. Start it with torchrun.")
    parser.add_argument("--schedule", choices=steps, default="1f1b")
    parser.add_argument("--steps", type=int, default=30)
    args = parser.parse_args()
    ranks = int(os.environ.get("WORLD_SIZE", 0))
    if ranks < 2:
        parser.error("start it on two ranks or more: torchrun --standalone --nproc-per-node 2 " + __file__)

    if torch.cuda.is_available() and torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
        dist.init_process_group("nccl", device_id=device)
    else:
        device = torch.device("cpu")
        dist.init_process_group("gloo")

    chunks = 2 if args.schedule == "interleaved" else 1
    microbatches = 2 * ranks
    layers = bl.gpt(blocks=2 * ranks)
    for stage in my_stages(layers, chunks).values():
        stage.layers.to(device)
    batches = [bl.text_batch(2 * microbatches, 32, step) for step in range(args.steps)]
    batches = [(inputs.to(device), targets.to(device)) for inputs, targets in batches]
    losses = train(layers, batches, microbatches, chunks, 0.003, steps[args.schedule])
    if dist.get_rank() == ranks - 1:
        for step, loss in enumerate(losses):
            print(f"step {step}: loss {loss:.4f}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
"""
IMPORTS = "import argparse\nimport os\nimport torch\nimport torch.distributed as dist\nimport bubblelab as bl"


def compare_bubbles(notebook: Namespace) -> None:
    """Run each of the four steps, paced, and print its bubble beside the formula's."""
    ranks = 3
    microbatches = 6
    traces = []
    rows = [[f"S={ranks}, M={microbatches}", "formula", "predicted", "measured (paced)"]]
    for name, check in STEPS.items():
        if _say_what_is_missing(notebook, f"{name} was not run", "Stage", "execute", name):
            continue
        chunks = 2 if check is INTERLEAVED else 1
        size = Size(ranks, microbatches, chunks, microbatches)
        try:
            with closing(Attempt(sendable(name, notebook[name]), (), TIMEOUT)) as attempt:
                trace = check.judged(attempt, {}, size, PACE.per_chunk(chunks))
        except Wrong as wrong:
            print(f"{name} does not work yet with your own earlier code. {wrong}")
            continue
        # The naive pipeline fills and drains for each micro-batch, as if M were 1.
        in_a_row = 1 if check is NAIVE else chunks * microbatches
        formula = "1 - 1/S" if check is NAIVE else f"(S-1)/({'v' if chunks > 1 else ''}M+S-1)"
        predicted = (ranks - 1) / (in_a_row + ranks - 1)
        rows.append([check.name, formula, f"{predicted:.1%}", f"{trace.bubble:.1%}"])
        traces.append(trace)
    if traces:
        print(table(rows, left=(0, 1)))
        rewards.show(bl.plot(*traces))


def compare_losses(notebook: Namespace) -> None:
    """Train with `train` and `interleaved_step`, and draw the losses over those of one process."""
    if _say_what_is_missing(notebook, "Nothing was trained", "Stage", "execute", "train", "interleaved_step"):
        return
    size = Size(ranks=3, microbatches=3, chunks=2, rows=24)
    steps = 15
    try:
        with closing(Attempt(sendable("train", notebook["train"]), (), TIMEOUT)) as attempt:
            losses = trained(attempt, {}, size, steps, step=notebook["interleaved_step"])
    except Wrong as wrong:
        print(f"Training does not work yet with your own earlier code. {wrong}")
        return
    print(f"All {steps} losses equal one process's to within 1e-7.")
    draw_losses(losses, size)


def write_pipeline(notebook: Namespace, path: str | Path = "my_pipeline.py") -> None:
    """Write the learner's code, as it was last run, with all that it uses and a `main`."""
    path = Path(path)
    wanted = ["my_stages", "Stage", "execute", *STEPS, "train"]
    if _say_what_is_missing(notebook, f"{path} was not written", *wanted):
        return
    try:
        body = _module(notebook.get("In", []), wanted)
    except ValueError as error:
        print(f"{path} was not written: {error}")
        return
    if path.exists() and not _is_as_written(path):
        print(f"{path} has changes of yours, so it was left alone. Move it, or give this cell another name.")
        return
    path.write_text(f"{STAMP}{digest(body)}\n{body}", encoding="utf-8")
    print(
        f"Wrote {path}. In a terminal, in its folder:\n  torchrun --standalone --nproc-per-node 2 {path.name}"
    )


def _say_what_is_missing(notebook: Namespace, consequence: str, *names: str) -> bool:
    missing = [name for name in names if name not in notebook or is_stub(notebook[name])]
    if missing:
        print(f"{consequence}: first write and run {', '.join(missing)}.")
    if not notebook.keys() >= set(names):
        print("After a restart, Run > Run All Above Selected Cell brings your code back.")
    return bool(missing)


def _is_as_written(path: Path) -> bool:
    stamp, _, body = path.read_text(encoding="utf-8", errors="replace").partition("\n")
    return stamp == STAMP + digest(body)


def _module(cells: list[str], wanted: list[str]) -> str:
    """The latest definitions of these names, each below the definitions that it uses."""
    definitions = _definitions([*cells, IMPORTS])
    if lost := [name for name in wanted if name not in definitions]:
        raise ValueError(f"this kernel's history has no cell that defines {', '.join(lost)}; run it again.")
    seen: set[str] = set()
    imports = IMPORTS.splitlines()
    rest: list[str] = []

    def add(name: str) -> None:
        if name in definitions and name not in seen:
            seen.add(name)
            statements = definitions[name]
            for statement in statements:
                _require_no_toolkit(name, statement)
                for used in sorted(statement.reads):
                    add(used)
            (imports if statements[0].is_import else rest).append(
                "\n".join(each.source for each in statements)
            )

    for name in wanted:
        add(name)
    return "\n\n\n".join(["\n".join(dict.fromkeys(imports)), *dict.fromkeys(rest), MAIN])


def _definitions(cells: list[str]) -> dict[str, list[Statement]]:
    """The statement that last defined each name, followed by any that altered it."""
    definitions: dict[str, list[Statement]] = {}
    for cell in cells:
        with suppress(SyntaxError):
            for statement in statements_of(cell):
                for name in statement.alters & definitions.keys():
                    if not definitions[name][0].is_import:
                        definitions[name].append(statement)
                for name in statement.defines:
                    definitions[name] = [statement]
    return definitions


def _require_no_toolkit(name: str, statement: Statement) -> None:
    for node in ast.walk(statement.node):
        match node:
            case ast.Attribute(ast.Name("bl"), used) if used not in ("gpt", "gpt_loss", "text_batch"):
                raise ValueError(
                    f"{name} uses bl.{used}, and the file takes only the model and its text from the toolkit."
                )
