"""`bl.explore_plan()`: the planner's app as a widget."""

from collections.abc import Mapping
from typing import Any

from ....analysis.planner import Plan, as_model
from ..widget import LiveWidget
from .app import PlannerApp


def explore_plan(
    model: str | Mapping[str, Any] = "llama3-70b", gpus: int = 64, gpu: str = "a100"
) -> "PlanExplorer":
    """Controls for a model and a cluster, over the layouts that `bl.plan` ranks for them.

    `model` is a preset's name or the contents of a config.json. Every figure is an estimate.
    """
    return PlanExplorer(PlannerApp(as_model(model), gpus, gpu=gpu))


class PlanExplorer(LiveWidget):
    app: PlannerApp
    in_still = ("chart", "table", "timeline")

    @property
    def plan(self) -> Plan:
        """For the controls as they stand."""
        return self.app.plan
