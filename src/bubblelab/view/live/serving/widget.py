"""`bl.explore_serving()`: the app in which the learner trades latency for throughput, as a widget."""

from ..widget import LiveWidget
from .app import Figures, ServingApp


def explore_serving(
    stages: int = 4, *, chunk: int = 128, prompt: int = 1024, chats: int = 4
) -> "ServingExplorer":
    """Sliders over a simulated server, where a prompt of `prompt` tokens arrives among `chats` chats.

    A batch takes every chat that is ready, and at most `chunk` tokens of prompts.
    """
    return ServingExplorer(ServingApp(stages, chunk, prompt, chats))


class ServingExplorer(LiveWidget):
    app: ServingApp

    @property
    def figures(self) -> Figures:
        return Figures.of(self.app.serve(self.app.values()["chunk"]))
