"""Which parts of the toolkit an answer may call. The guard names them in strings, which no import checks."""

from importlib.util import find_spec
from inspect import signature

import pytest

import bubblelab as bl
from bubblelab.course import labs
from bubblelab.course.checking.guard import HARMLESS, NotAllowed, guarded

ALWAYS_ALLOWED = [
    *("Action", "Costs", "Lab", "Recorder", "Schedule", "Trace", "validate"),
    *("explore", "explore_cuts", "figure", "gpt", "gpt_loss", "inspect", "text_batch"),
    *("plot", "plot_bubble", "plot_loss", "plot_memory", "plot_placement"),
]
ONLY_IF_NAMED = {
    "schedule": ("1f1b", 2, 2),
    "simulate": (bl.schedule("1f1b", 2, 2),),
    "partition": ([1, 2, 3], 2),
    "bubble_bound": (2, 2, bl.Costs(), 2),
    "search": (2, 2, bl.Costs(), 2),
}


def is_refused(name):
    """Call `bl.name` from an answer, with nonsense for each argument so that it does no work."""
    function = getattr(bl, name)
    parameters = signature(function).parameters.values()
    arguments = [object() for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD]
    try:
        guarded(lambda: function(*arguments), may_use=())()
    except NotAllowed:
        return True
    except (TypeError, ValueError, AttributeError):  # it got in, and disliked its arguments
        pass
    return False


@pytest.mark.parametrize("module", HARMLESS)
def test_each_harmless_module_exists(module):
    spec = find_spec(f"bubblelab.{module}")
    assert spec and spec.origin  # a folder that a move left empty has a spec, but no origin


def test_what_an_exercise_may_use_is_a_public_name():
    exercises = [each for lab in labs.lab_ids() for each in labs.exercises(lab).values()]
    assert {name for each in exercises for name in each.may_use} <= set(bl.__all__)


@pytest.mark.parametrize("name", ALWAYS_ALLOWED)
def test_any_answer_may_use_data_types_models_and_pictures(name):
    assert not is_refused(name)


@pytest.mark.parametrize("name", ["launch", "run_step", "Pipeline", "to_pytorch", "plan", *ONLY_IF_NAMED])
def test_the_rest_is_refused(name):
    assert is_refused(name)


@pytest.mark.parametrize("name", ONLY_IF_NAMED)
def test_a_function_named_in_may_use_runs_to_its_end(name):
    assert guarded(lambda: getattr(bl, name)(*ONLY_IF_NAMED[name]), [name])() is not None
