"""The explorer's app as a widget."""

from ..widget import LiveWidget
from .app import ExplorerApp
from .setting import Setting


class Explorer(LiveWidget):
    app: ExplorerApp

    @property
    def setting(self) -> Setting:
        return self.app.setting
