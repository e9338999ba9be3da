"""The explorer's app as a widget."""

from .apps.explorer import ExplorerApp
from .apps.setting import Setting
from .stills import explorer_still
from .widget import SliderWidget


class Explorer(SliderWidget):
    app: ExplorerApp

    def __init__(self, app: ExplorerApp) -> None:
        super().__init__(app, lambda: explorer_still(app))

    @property
    def setting(self) -> Setting:
        return self.app.setting

    def __repr__(self) -> str:
        return "<Explorer: run this cell in JupyterLab to move its sliders>"
