r"""Read CSV as spreadsheets save it: with any delimiter, and perhaps a title above the headings.

>>> sheet = read_sheet("Our runs\nid;gpus\n\nfirst; 8\n", "runs.csv", lambda cells: "gpus" in cells)
>>> sheet.headings, list(sheet.rows)
(['id', 'gpus'], [(4, ['first', '8'])])
"""

import csv
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import product
from typing import NamedTuple

HEADINGS_WITHIN = 50  # lines
LONGEST_HEADINGS = 2**17  # characters
DELIMITERS = ",;\t|"

Rows = Iterator[tuple[int, list[str]]]  # those that are not blank, each with the number of its last line


class Sheet(NamedTuple):
    line: int  # of the headings
    headings: list[str]
    delimiter: str
    rows: Rows


def read_sheet(text: str, file: str, known: Callable[[list[str]], int], strict: bool = True) -> Sheet:
    """The headings are the first row with the most cells that are `known`. `strict` refuses bad quoting."""
    lines = [line + "\n" for line in text.split("\n")]
    csv.field_size_limit(max(len(text), csv.field_size_limit()))  # Moodle's online text may hold a picture
    top = [line[:LONGEST_HEADINGS] for line in lines[:HEADINGS_WITHIN]]

    def known_in(start: int, delimiter: str) -> int:
        with suppress(ValueError, StopIteration):
            return known(next(_rows(top, start, delimiter, file, strict=False))[1])
        return 0

    start, delimiter = max(product(range(len(top)), DELIMITERS), key=lambda each: known_in(*each))
    rows = _rows(lines, start, delimiter, file, strict)
    return Sheet(*next(rows, (1, [])), delimiter, rows)


def _rows(lines: list[str], start: int, delimiter: str, file: str, strict: bool) -> Rows:
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=strict)
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield start + reader.line_num, cells
    except csv.Error as error:
        place = f"{file}, line {start + reader.line_num}"
        raise ValueError(f"{place}: the row is cut off or badly quoted ({error}).") from None
