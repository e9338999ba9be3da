"""Markdown links in a copy of the course that holds only some of its labs and pages."""

import itertools
import re
from collections.abc import Callable
from pathlib import Path
from urllib.parse import unquote

# Code comes first, so that `ORDERS[name](rank)` is not taken for a link.
CODE_OR_LINK = re.compile(
    r"```.*?```|`[^`\n]*`|(?<!!)\[(?P<words>[^\[\]]+)\]\((?!\w+:)(?P<file>[^()\s#]+)(?:#[^()\s]*)?\)",
    re.DOTALL,
)


def without_dead_links(text: str, folder: Path) -> str:
    """`text` belongs to a file in `folder`. A link to a file that is not there becomes words that say so."""
    return unlinked(text, lambda file: not (folder / unquote(file)).exists())


def wordings(text: str) -> set[str]:
    """Every form in which an edition may hand out this text of a lab. An edition has all the lessons."""
    files = {match["file"] for match in CODE_OR_LINK.finditer(text) if match["file"]}
    optional = [file for file in files if not file.startswith("../notebooks/")]
    choices = (each for size in range(len(optional) + 1) for each in itertools.combinations(optional, size))
    return {unlinked(text, absent.__contains__) for absent in choices}


def unlinked(text: str, is_absent: Callable[[str], bool]) -> str:
    """Students' notebooks keep these words, and the grader must know them from their own: change none."""

    def replace(match: re.Match[str]) -> str:
        if not match["file"] or not is_absent(match["file"]):
            return match[0]
        why = "not set in this edition" if match["file"].endswith(".ipynb") else "in the course's repository"
        return f"{match['words']} ({why})"

    return CODE_OR_LINK.sub(replace, text)
