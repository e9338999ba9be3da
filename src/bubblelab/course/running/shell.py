"""IPython as the grader runs it: with no screen, and with no way to install packages by accident."""

import re
import sys
from collections.abc import Callable
from typing import Any

from IPython.core.compilerop import CachingCompiler
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

INSTALLS = re.compile(
    r"\b(pip3?|conda|(micro)?mamba|uv|apt(-get)?)\b.*\b((un)?install|add|remove|sync|upgrade)\b"
)


class NamingCompiler(CachingCompiler):
    file = ""

    def get_code_name(self, raw_code: str, transformed_code: str, number: int) -> str:
        return self.file


class GradingShell(InteractiveShell):
    grader: object  # a Lab that is made in this shell hands it the answers
    on_error: Callable[[BaseException | None], None]
    on_install: Callable[[], None]

    @classmethod
    def start(
        cls, on_error: Callable[[BaseException | None], None], on_install: Callable[[], None]
    ) -> "GradingShell":
        config = Config(
            HistoryManager={"enabled": False},
            InteractiveShell={"display_page": True, "xmode": "Minimal"},
            DisplayFormatter={"active_types": ["text/plain"]},
        )
        shell = cls.instance(config=config, compiler_class=NamingCompiler)
        shell.on_error = on_error
        shell.on_install = on_install
        return shell

    def run_as(self, file: str, cell: str) -> BaseException | None:
        """Run a cell, which tracebacks then call `file`, and return its error."""
        self.compile.file = file
        result = self.run_cell(cell, store_history=True)
        return result.error_before_exec or result.error_in_exec

    def showtraceback(self, *args: Any, **kwargs: Any) -> None:
        """%run and %%capture show an error without raising it."""
        self.on_error(sys.exception())

    def enable_gui(self, gui: str | None = None) -> None:
        """For %matplotlib."""

    def ask_exit(self) -> None:
        """For exit(). The later cells are graded all the same."""

    def system(self, cmd: str) -> None:
        if not self._installs(cmd):
            self.system_piped(cmd)

    def getoutput(self, cmd: str, split: bool = True, depth: int = 0) -> Any:
        return [] if self._installs(cmd) else super().getoutput(cmd, split, depth + 1)

    def run_cell_magic(self, magic_name: str, line: str, cell: str) -> Any:
        if magic_name in ("bash", "sh", "script") and self._installs(cell):
            return None
        return super().run_cell_magic(magic_name, line, cell)

    def _installs(self, command: str) -> bool:
        """`%pip install` needs a network, and would change the packages that others are graded with."""
        if found := bool(INSTALLS.search(command)):
            self.on_install()
        return found
