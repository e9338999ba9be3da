"""Find the line of the user's own that has led here, so that a warning can point at it."""

import inspect
import traceback
import warnings

PASSED_THROUGH = ("bubblelab", "torch", "transformers", "peft", "copy", "contextlib")


def users_line() -> tuple[str, int]:
    """Its file and number; and how far it lies from this function's caller, as `stacklevel` counts."""
    stack = list(traceback.walk_stack(inspect.currentframe()))
    packages = [str(frame.f_globals.get("__name__")).partition(".")[0] for frame, _ in stack]
    level = next((n for n, package in enumerate(packages) if package not in PASSED_THROUGH), 1)
    frame, line = stack[level]
    return f"{frame.f_code.co_filename}, line {line}", level


def warn_user(message: str) -> None:
    _, level = users_line()
    warnings.warn(message, stacklevel=level)
