"""The pages of the manual that an edition holds."""

import shutil
from pathlib import Path

from ...course.handout.links import without_dead_links
from ...course.handout.materials import manual_pages
from ...locations import MATERIALS


def _pages() -> list[Path]:
    """An edition's README says how to install it, and its playground would not be live."""
    pages = [page.relative_to(MATERIALS) for page in manual_pages()]
    return [page for page in pages if page.stem not in ("install", "playground")]


def write_manual(edition: Path) -> None:
    """Call it when the rest of the edition is in place, since a page may link to a lesson or a lab."""
    for page in _pages():
        (edition / page).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(MATERIALS / page, edition / page)
    for copy in (edition / page for page in _pages()):
        copy.write_text(without_dead_links(copy.read_text(encoding="utf-8"), copy.parent), encoding="utf-8")


def contents() -> str:
    titles = {page: (MATERIALS / page).read_text(encoding="utf-8").split("\n")[0] for page in _pages()}
    return "\n".join(f"- [{title.lstrip('# ')}]({page.as_posix()})" for page, title in titles.items())
