"""What every app is: a state, the page that shows it, and the events that change it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

Json = dict[str, Any]


class App(ABC):
    """A notebook's widget and the book's worker both drive an app through these three methods."""

    # Whoever shows the app sets this, so that a long event can show a page before it ends.
    redraw: Callable[[], None] | None = None

    @abstractmethod
    def page(self) -> Json:
        """{"name": "explorer", "label": "A sentence for screen readers.", "blocks": [...]}"""

    @abstractmethod
    def handle(self, name: str, value: Any) -> None:
        """Take one event from the page. Bad input becomes a note in the page, never an exception."""

    def spec(self) -> Json | None:
        """What `open_app` needs to make this app again, or None where JSON cannot say it."""
        return None
