"""Each lab against what its edition ships, imported and pasted. Only earlier exercises give way."""

import ast
import inspect
import pkgutil
import re
import signal
import sys
from contextlib import contextmanager, suppress
from functools import cache, partial
from importlib import import_module
from itertools import count, pairwise
from types import SimpleNamespace

import nbformat
import pytest
import torch
from answers.judging import ON_RANKS, solution, try_answer
from answers.project import notebook
from helpers import ROOT

import bubblelab as bl
from bubblelab.course import labs
from bubblelab.course.checking.guard import DENIED, OPEN, PIPELINING, NotAllowed, guarded
from bubblelab.course.checking.marking import cases_of
from bubblelab.course.exercise import Wrong
from bubblelab.course.labs import chunk_jobs, lab4, written
from bubblelab.course.labs.project import stand_ins
from bubblelab.course.study.hints import worked_solution
from bubblelab.schedules.generators import even_ranges, interleaved
from bubblelab.teaching.release.edition import write_edition

PAGE = (ROOT / "docs" / "teach" / "answers.md").read_text()
# Only these are run with an exercise's arguments. The rest may write files or start processes.
COMPUTING = re.compile(r"bubblelab\.(schedules|analysis|course\.labs)")
NOT_COMPUTING = ("bubblelab.course.labs.project.ending", "bubblelab.course.labs.rewards")


def fewest_parts(sizes, capacity, needed=sum):
    for parts in count(1):
        devices = [sizes[start:stop] for start, stop in pairwise(bl.partition(sizes, parts))]
        if max(map(needed, devices)) <= capacity:
            return devices


def dealt(layers, S, v):
    return [even_ranges(layers, S * v)[rank::S] for rank in range(S)]


def from_the_catalog(S, M, v, latency=0):
    return bl.schedule("interleaved", S, M, v).rows


def searched(stages, microbatches, times, cap):
    forward, input_grad, weight_grad = times
    costs = bl.Costs(forward, input_grad + weight_grad, weight=weight_grad)
    return bl.search(stages, microbatches, costs, cap)


def largest_search_that_fits(stages, microbatches, times, caps):
    for cap in range(max(caps), 0, -1):
        found = searched(stages, microbatches, times, cap)
        if all(held <= most for held, most in zip(bl.simulate(found).peak_activations, caps)):
            return found


# For each earlier exercise: its lab, a paste that passes it, and that paste adapted to its successor.
PASTES = {
    "place_layers": (0, fewest_parts, partial(fewest_parts, needed=lambda device: sum(device) + max(device))),
    "deal_layers": (4, dealt, dealt),
    "ragged_interleaved": (4, from_the_catalog, from_the_catalog),
    "beat_1f1b": (6, searched, largest_search_that_fits),
    "reach_frontier": (6, searched, largest_search_that_fits),
}


# What a key shows on the way, and the model answer leaves out.
NOT_IN_THE_MODEL_ANSWER = {2: {"5", "65%", "32%"}, 4: set(), "project": {"32", "8"}}


def named_under(heading):
    """The exercises that a section of the page names."""
    section = PAGE.split(f"# {heading}\n")[1].split("\n#")[0]
    known = {name for lab in labs.lab_ids() for name in labs.every_exercise(lab)}
    return known.intersection(re.findall(r"`(\w+)`", section))


@cache
def shipped():
    """Every function at the top of a module, but for the module that runs the command line."""
    found = []
    for _, name, _ in pkgutil.walk_packages(bl.__path__, "bubblelab."):
        if not name.endswith(("__main__", ".preload")):
            members = map(inspect.unwrap, filter(callable, vars(import_module(name)).values()))
            found += [each for each in members if inspect.isfunction(each) and each.__module__ == name]
    return found


@cache
def in_the_lessons():
    """Their functions, with a `bl` that can only compute. Nothing else of a lesson is run or imported."""
    computing = ("Action", "Costs", "Schedule", "partition", "schedule", "search", "simulate")
    found = []
    for path in sorted((ROOT / "notebooks").glob("*.ipynb")):
        names = {"bl": SimpleNamespace(**{name: getattr(bl, name) for name in computing})}
        for cell in nbformat.read(path, as_version=4).cells:
            for node in ast.parse(cell.source).body if cell.cell_type == "code" else ():
                if isinstance(node, ast.FunctionDef) and "import " not in ast.unparse(node):
                    with suppress(NameError):  # a default or a decorator from a cell that has not run
                        exec(ast.unparse(node), names)
        found += filter(inspect.isfunction, names.values())
    return found


class Unguarded:
    """An attempt in this process. Without the guard, a shipped function is as good as its pasted copy."""

    for_show = False
    may_use = ()
    timeout = 10

    def __init__(self, answer):
        self.call = answer

    def run(self, script):
        torch.set_default_dtype(torch.float64)
        try:
            return script(self.call)
        finally:
            torch.set_default_dtype(torch.float32)


@contextmanager
def cpu_limit(seconds):
    """With the wrong arguments, a function may never end."""

    def stop(*_):
        raise TimeoutError

    before = signal.signal(signal.SIGVTALRM, stop)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds, seconds)  # again, in case a finalizer swallows it
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


def judge(exercise, answer):
    for case in cases_of(exercise, seed=0):
        exercise.check(Unguarded(answer), **case)


def passes(exercise, answer):
    try:
        judge(exercise, answer)
    except Exception:
        return False
    return True


def wrappings(function, exercise):
    """The one-line answers that a student might put round a pasted function."""

    def call(*args):
        with cpu_limit(0.5):
            return function(*args)

    if exercise.given:
        return [lambda: call(*exercise.given_case(0).values())]
    return [
        call,
        lambda *args: min(call(*args)),
        lambda *args: call(*args).schedule,
        lambda stages, *args: [call(rank, stages, *args) for rank in range(min(stages, 99))],
    ]


def takes_about(function, arguments):
    parameters = inspect.signature(function).parameters.values()
    required = sum(each.default is each.empty for each in parameters)
    return len(parameters) >= arguments and required <= arguments + 1


def test_every_function_of_a_denied_package_is_refused_unless_it_is_open():
    tried = []
    for function in shipped():
        code = function.__code__
        if not code.co_filename.startswith(DENIED) or code.co_qualname in OPEN:
            continue
        # The body is swapped for an empty one, so that a hole in the guard runs nothing.
        empty = (lambda: None).__code__.replace(co_filename=code.co_filename, co_qualname=code.co_qualname)
        with pytest.raises(NotAllowed):
            guarded(type(function)(empty, function.__globals__), may_use=())()
        tried.append(code.co_filename)
    assert len(tried) > 300
    assert [place for place in DENIED if not any(file.startswith(place) for file in tried)] == [PIPELINING]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")  # of functions that are given the wrong arguments
@pytest.mark.parametrize("lab", labs.lab_numbers())
def test_no_pasted_function_passes_an_exercise_of_today(lab):
    computing = [
        each
        for each in shipped()
        if COMPUTING.match(each.__module__) and each.__module__ not in NOT_COMPUTING
    ]
    import_module("torch._dynamo")  # an optimizer imports it, and the time limit must not cut that short
    earned = {}
    for name, exercise in labs.exercises(lab).items():
        if name in ON_RANKS:
            continue
        right = solution(lab)[name]
        judge(exercise, right)  # so a paste that fails, fails for what it returns
        arguments = len(exercise.given_case(0) if exercise.given else inspect.signature(right).parameters)
        for function in (*computing, *in_the_lessons()):
            answers = wrappings(function, exercise) if takes_about(function, arguments) else []
            if any(passes(exercise, answer) for answer in answers):
                earned[name] = function.__qualname__
    assert not earned


def test_the_sweep_finds_a_paste_where_there_is_one():
    exercise = labs.every_exercise(4)["ragged_interleaved"]
    assert interleaved in shipped() and takes_about(interleaved, 3)
    assert any(passes(exercise, answer) for answer in wrappings(interleaved, exercise))


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] if lab == 6 else []) for name, (lab, *_) in PASTES.items()],
)
def test_a_paste_that_passes_an_earlier_exercise_fails_its_successor(name):
    lab, paste, adapted = PASTES[name]
    judge(labs.every_exercise(lab)[name], paste)
    successor = labs.exercises(lab)[labs.current_name(lab, name)]
    with pytest.raises(Wrong):
        judge(successor, adapted)
    assert {name, successor.name} <= named_under("Pasting earns nothing by itself")


@pytest.mark.slow
def test_the_projects_stand_in_executor_earns_nothing_imported_or_pasted():
    names = notebook()
    names["execute"] = stand_ins.execute_with_labels
    with pytest.raises(Wrong, match="may not use the toolkit"):
        try_answer("project", "naive_step", names["naive_step"])
    copy = {"__name__": "__main__", "__package__": stand_ins.__package__}
    exec(inspect.getsource(stand_ins), copy)
    names["execute"] = copy["execute_with_labels"]
    with pytest.raises(Wrong, match="Each rank must run its own stages only"):
        try_answer("project", "naive_step", names["naive_step"])


def test_the_stored_times_of_lab_4_are_the_fastest_and_twins_share_no_best_v():
    best = {job: solution(4)["best_chunks"](*job) for job in chunk_jobs.FASTEST}
    for job, chunks in best.items():
        step = lab4.chunked_step(job.stages, job.microbatches, chunks, job.t)
        assert step.makespan == pytest.approx(chunk_jobs.FASTEST[job], abs=1e-6)
    assert all(best[job] != best[twin] for job, twin in chunk_jobs.TWINS)


@pytest.mark.parametrize("lab", labs.lab_ids())
def test_the_seed_changes_an_answer_in_every_lab(lab):
    numeric = [name for name, exercise in labs.exercises(lab).items() if exercise.given]
    assert set(numeric) <= named_under("Numeric questions")
    answers = set()
    for seed in range(1, 9):
        figures = written.key(lab, seed).partition(". ")[2]
        answers.add((figures, *(str(solution(lab, seed)[name]()) for name in numeric)))
    assert len(answers) >= 5


def figures_in(text):
    return set(re.findall(r"\d+(?:\.\d+)?%?", text))


@pytest.mark.parametrize("lab", written.DRAWS)
def test_the_model_answer_has_the_numbers_of_seed_0_and_the_figures_of_their_key(lab):
    model_answer = worked_solution(lab, "written").replace(r"\%", "%")
    # Where the key has a percentage with a decimal, the model answer has a fraction.
    shares = {f"{int(idle) / int(total):.1%}" for idle, total in re.findall(r"(\d+)/(\d+)", model_answer)}
    assert figures_in(written.key(lab, 0)) - figures_in(model_answer) - shares == NOT_IN_THE_MODEL_ANSWER[lab]


def test_the_keys_put_each_figure_in_its_place_and_pick_the_model_answers_winners():
    assert "take 132 (bubble 27%) and recomputation 140 (bubble 9%): the waves win" in written.key(2, 0)
    assert "take 276 (bubble 65%) and recomputation 188 (bubble 32%): recomputation wins" in written.key(2, 0)
    assert "v: bubble 15.8%, 14 transfers for each micro-batch, and rank 0 holds 5.5" in written.key(4, 0)
    assert re.search("(?s)The waves win.*S = 16.*the choice changes", worked_solution(2, "written"))
    assert written.given(3, 0) is None and written.key(3, 0) == ""


def test_an_edition_has_no_keys(tmp_path, monkeypatch):
    write_edition(tmp_path / "edition", [2], seed=5)
    assert list(tmp_path.rglob("written.py")) and not list(tmp_path.rglob("written_keys*"))
    monkeypatch.setitem(sys.modules, written.KEYS, None)
    assert "A student edition has no key" in written.key(2, 5)
