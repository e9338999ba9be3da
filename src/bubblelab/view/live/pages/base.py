"""What every app is: a state, the page that shows it, and the events that change it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from numbers import Real
from typing import Any

from ...description import Json


class App(ABC):
    """A notebook's widget and the book's worker both drive an app through `page`, `handle` and `spec`."""

    # Whoever shows the app sets this, so that a long event can show a page before it ends.
    redraw: Callable[[], None] | None = None
    refusal = ""  # why the last event was not taken

    @abstractmethod
    def page(self) -> Json:
        """{"label": "A sentence for screen readers.", "blocks": [...]}"""

    def handle(self, name: str, value: Any) -> None:
        """Take one event from the page. Bad input becomes a note in the page, never an exception."""
        self.refusal = ""
        try:
            self.set(name, value)
        except ValueError as error:
            self.refusal = str(error)

    def set(self, name: str, value: Any) -> None:
        """Move a control or press a button. Raises ValueError for a name or a value that it does not have."""
        raise ValueError(f"There is no control called {name!r}.")

    def values(self) -> dict[str, Any]:
        """The value of each slider and dropdown, by its name."""
        return {}

    def spec(self) -> Json | None:
        """What `open_app` needs to make this app again, or None where JSON cannot say it."""
        return None


def on_slider(name: str, value: object, low: float, high: float) -> float:
    """`value`, stopped at the ends of its slider."""
    if not isinstance(value, Real) or not math.isfinite(value):
        raise ValueError(f"{name} takes a number from {low} to {high}; got {value!r:.60}.")
    return float(min(max(float(value), low), high))
