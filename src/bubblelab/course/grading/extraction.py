"""Run a submission's code in a worker, one statement at a time, and bring back its answers.

A statement that fails, never ends or kills the worker costs only itself: the rest run without it.
The answers come back as bytes and are marked in fresh workers, out of reach of whatever else the code did.
"""

import ast
import linecache
import marshal
import re
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from ...runtime.processes.failures import WorkerError
from ...runtime.processes.pickling import pickled
from ...runtime.processes.pool import Pool
from ..checking.guard import limit_memory, offer_display
from ..lab import Lab, is_stub
from ..notebook import Notebook
from .released import released_openings

DEFINITIONS = (ast.FunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom)
MAX_LOSSES = 3  # after this many lost workers, only definitions and imports are still run
TIMING_MAGIC = re.compile(r"\A%%(time|capture|prun)\b.*")

Namespace = dict[str, Any]  # the notebook's global names


class Statement(NamedTuple):
    place: str
    code: bytes
    is_definition: bool


@dataclass
class Extraction:
    answers: dict[str, bytes] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    timed_out: bool = False


def extract(
    submission: Notebook, original: Notebook, names: list[str], seed: int, timeout: float
) -> Extraction:
    """Runs the course's own set-up cells, then each cell that is not as the course handed it out."""
    result, handed_out = Extraction(), set(original.texts("code"))
    handed_out |= {text for text in submission.texts("code") if text in released_openings(text, "code")}
    cells = [("the set-up", cell.text) for cell in original.cells if "setup" in cell.tags]
    cells += [
        (f"cell {number}", cell.text)
        for number, cell in enumerate(submission.cells, start=1)
        if cell.kind == "code" and cell.text not in handed_out
    ]
    statements = [statement for cell in cells for statement in _statements(*cell, result.notes)]
    for losses in range(1, 2 * MAX_LOSSES + 1):
        running: list[Statement] = []
        try:
            with closing(Pool[Namespace](1, "cpu")) as worker:
                worker.build([_new_namespace], timeout, "The namespace")
                _run_all(worker, timeout, statements, running, names, seed, result)
            break
        except WorkerError as error:
            result.timed_out |= error.kind == "timeout"
            what = f"ran for over {timeout:g} s" if error.kind == "timeout" else "ended its process"
            result.notes.append(
                f"The code at {running[-1].place if running else 'the end'} {what}, and was left out."
            )
            statements = [
                s for s in statements if s not in running and (s.is_definition or losses < MAX_LOSSES)
            ]
    return result


def _run_all(
    worker: Pool[Namespace],
    timeout: float,
    statements: list[Statement],
    running: list[Statement],
    names: list[str],
    seed: int,
    result: Extraction,
) -> None:
    errors: dict[Statement, str] = {}
    # The second round is for cells that were moved above what they need.
    for again in (False, True):
        for statement in statements:
            if not again or errors.get(statement, "").startswith("NameError"):
                running[:] = [statement]
                errors[statement] = worker.run([partial(_execute, statement.code, seed)], timeout)[0]
    running.clear()
    result.notes += [f"The code at {s.place} raised {error}" for s, error in errors.items() if error]
    for name in names:
        (answer,) = worker.run([partial(_answer, name)], timeout)
        if isinstance(answer, bytes):
            result.answers[name] = answer
        elif answer:
            result.notes.append(answer)


def _statements(cell: str, text: str, notes: list[str]) -> Iterator[Statement]:
    from IPython.core.inputtransformer2 import TransformerManager

    try:
        source = TransformerManager().transform_cell(TIMING_MAGIC.sub("pass", text))
        body = ast.parse(source).body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        notes.append(f"The code in {cell} is not valid Python: {error}.")
        return
    linecache.cache[cell] = (len(source), None, source.splitlines(keepends=True), cell)
    for node in body:
        if not ast.unparse(node).startswith("get_ipython()"):  # magics and shell commands
            with suppress(SyntaxError):  # such as an await outside a function
                code = compile(ast.Module([node], []), cell, "exec")
                yield Statement(
                    f"line {node.lineno} of {cell}", marshal.dumps(code), isinstance(node, DEFINITIONS)
                )


def _new_namespace() -> Namespace:
    """In the worker."""
    limit_memory()
    offer_display()
    for method in ("check", "check_all", "show"):  # the grader does the checking
        setattr(Lab, method, lambda *args, **kwargs: None)
    return {"__name__": "__main__"}


def _execute(code: bytes, seed: int, namespace: Namespace) -> str:
    """In the worker. Returns the error, if any."""
    try:
        exec(marshal.loads(code), namespace)
    except BaseException as error:
        return f"{type(error).__name__}: {error}"[:200]
    finally:
        if isinstance(lab := namespace.get("lab"), Lab):
            lab.seed = seed
    return ""


def _answer(name: str, namespace: Namespace) -> bytes | str:
    """In the worker. The pickled answer, or why there is none."""
    answer = namespace.get(name)
    try:
        return pickled(answer, name) if callable(answer) and not is_stub(answer) else ""
    except ValueError as error:
        return str(error)
