"""Read CSV as records, and write CSV in which text stays text."""

import csv
import io
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from ...files import read_text
from ...spreadsheets import read_sheet
from .students import squeezed

MAX_TABLE_BYTES = 16 * 2**20
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")

Record = dict[str, str]


def read_records(path: Path, known: Collection[str], remedy: str) -> dict[int, Record]:
    """Each line under the headings, by its number. The headings are the line with most of `known`."""

    def count(values: list[str]) -> int:
        found = sum(squeezed(value) in known for value in values)
        return found if found > 1 or len(values) == 1 else 0  # one is enough for a list of one column

    _, headings, _, rows = read_sheet(read_text(path, MAX_TABLE_BYTES), str(path), count, strict=False)
    if not count(headings):
        raise ValueError(f"{path} has no line of headings. {remedy}")
    records = {}
    for number, values in rows:
        if not any(map(squeezed, values)) or values == headings:
            continue
        if any(values[len(headings) :]):
            raise ValueError(
                f"Line {number} of {path} has more values than there are headings; "
                "put a value that holds a comma in double quotes."
            )
        records[number] = dict.fromkeys(headings, "") | dict(zip(headings, values))
    return records


def cell(record: Record, *headings: str) -> str:
    """What stands under the first of these headings, squeezed, that has anything."""
    values = {squeezed(heading): value for heading, value in record.items()}
    return next((values[heading] for heading in headings if values.get(heading)), "")


def csv_text(columns: list[str], lines: Iterable[Mapping[str, object]]) -> str:
    text = io.StringIO()
    table = csv.DictWriter(text, columns)
    table.writeheader()
    table.writerows({column: _as_text(value) for column, value in line.items()} for line in lines)
    return text.getvalue()


def _as_text(value: object) -> object:
    """A spreadsheet would run a cell that starts like a formula. A dash alone is Moodle's empty cell."""
    is_formula = isinstance(value, str) and value != "-" and value.lstrip(" ").startswith(FORMULA_STARTS)
    return f"'{value}" if is_formula else value
