"""`bl.explore_cuts()`: the app in which the learner drags the cuts, as a widget."""

from collections.abc import Iterable, Sequence

from ..widget import LiveWidget
from .app import CutsApp


def explore_cuts(
    times: Iterable[float], stages: int = 4, *, microbatches: int = 8, cuts: Sequence[int] | None = None
) -> "CutExplorer":
    """A slider for each cut, over a simulated 1F1B step that is shown beside the uniform cut's.

    `times` holds each layer's forward plus backward, in any unit; the forward is taken to be a third of it.
    The sliders start at `cuts`, boundaries as `bl.partition` returns them, or else at the uniform cut.
    """
    return CutExplorer(CutsApp(times, stages, microbatches, cuts))


class CutExplorer(LiveWidget):
    app: CutsApp

    @property
    def cuts(self) -> list[int]:
        return list(self.app.cuts)
