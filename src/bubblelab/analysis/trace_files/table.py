"""A trace as a CSV table with the columns rank, action, start and end."""

import re
from collections.abc import Iterator

from ...schedules.csv_format import parse_action
from ...schedules.limits import require_size
from ...spreadsheets import Sheet, read_sheet
from ..events import Event
from ..trace_data import TraceData
from .checks import Entry

COLUMNS = ("rank", "action", "start", "end")
PER_SECOND = {"": 1, "s": 1, "sec": 1, "seconds": 1, "ms": 1e3, "us": 1e6, "μs": 1e6, "ns": 1e9}
PER_SECOND |= {"msec": 1e3, "milliseconds": 1e3, "usec": 1e6, "microseconds": 1e6, "nanoseconds": 1e9}
HEADING = re.compile(rf"(?:time[\s_]*)?({'|'.join(COLUMNS)}|unit)[\s_(\[]*({'|'.join(PER_SECOND)})[)\]]?")
COMMENT = re.compile(r"```|#(?![A-Z/0]+[!?]?$)")  # but not a spreadsheet's #REF!
RANK = re.compile(r"([0-9]{1,9})([.,]0*)?")
# By the decimal mark. The other mark, a space or an apostrophe may separate thousands.
NUMBERS = {
    mark: re.compile(
        rf"[-+]?([0-9]+|[1-9][0-9]{{0,2}}([{other}\s'’][0-9]{{3}})+|(?=[{mark}][0-9]))"
        rf"([{mark}][0-9]*)?([eE][-+]?[0-9]+)?"
    )
    for mark, other in (".,", ",.")
}

Row = dict[str, str]  # cells by column


def format_table(trace: TraceData) -> str:
    events = (event for row in trace.rows for event in row)
    lines = [f"{rank},{action},{float(start)},{float(end)}" for rank, action, start, end in events]
    return "\n".join([",".join(COLUMNS), *lines]) + "\n"


def parse_table(text: str, file: str) -> list[Entry]:
    sheet = read_sheet(text, file, lambda cells: len(dict(map(_heading, cells)).keys() & COLUMNS))
    header, headings = sheet.line, [_heading(cell) for cell in sheet.headings]
    columns = [column for column, _ in headings]
    units = {column: unit for column, unit in headings if column}
    if not units.keys() >= set(COLUMNS):
        raise ValueError(
            f"{file}, line {header}: a trace's header has the columns {','.join(COLUMNS)}; got "
            f"{sheet.delimiter.join(sheet.headings)[:60]!r}. A time's heading may end in s, ms, us or ns."
        )
    if len(units) < sum(map(bool, columns)):
        raise ValueError(f"{file}, line {header}: a column is there twice; keep one of each.")
    start, end = units["start"], units["end"]
    if "unit" not in columns and not (start and end) and PER_SECOND[start] != PER_SECOND[end]:
        raise ValueError(f"{file}, line {header}: only one of start and end has a unit; give it in both.")
    if "unit" not in columns and not (start or end):
        _refuse_a_unit_in_the_title(text.split("\n", header)[: header - 1], file)
    rows = dict(_rows(sheet, columns, file))
    if not rows:
        raise ValueError(f"{file}, line {header}: there are no actions below the header.")
    require_size(len(rows))
    mark = _decimal_mark(rows, sheet.delimiter)
    entries = []
    for place, row in rows.items():
        try:
            entries.append(Entry(_event(row, units, mark), place))
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from None
    return entries


def _refuse_a_unit_in_the_title(lines: list[str], file: str) -> None:
    for number, line in enumerate(lines, start=1):
        for word in re.findall(r"[^\W\d_]+", line.casefold()):
            if PER_SECOND.get(word, 1) != 1:
                raise ValueError(
                    f"{file}, line {number}: this says {word}, but the headings have no unit, which means "
                    f"seconds. Put it in both, as in start ({word}) or start (s)."
                )


def _heading(cell: str) -> tuple[str, str]:
    """The column that it names, and its unit. Both are empty for a column that is not read."""
    match = HEADING.fullmatch(cell.casefold())
    return (match[1], match[2]) if match else ("", "")


def _rows(sheet: Sheet, columns: list[str], file: str) -> Iterator[tuple[str, Row]]:
    for line, cells in sheet.rows:
        place = f"{file}, line {line}"
        if COMMENT.match(cells[0]):
            continue
        if any(cells[len(columns) :]):
            raise ValueError(
                f"{place}: there are {len(cells)} cells under {len(columns)} headings. "
                "With decimal commas, separate the cells by semicolons."
            )
        row = dict(zip(columns, cells))
        if missing := [column for column in columns if column and not row.get(column)]:
            raise ValueError(
                f"{place}: there is no {missing[0]}. Each row is one whole action, "
                "and a unit goes in the headings, as in start (ms)."
            )
        yield place, row


def _decimal_mark(rows: dict[str, Row], delimiter: str) -> str:
    """A point or a comma, for the whole file. 1,234 could have either, so the other times must decide."""
    times = [(place, row[column]) for place, row in rows.items() for column in ("start", "end")]
    if delimiter != ";" and not any("," in time for _, time in times):
        return "."
    fits = {mark: sum(bool(number.fullmatch(time)) for _, time in times) for mark, number in NUMBERS.items()}
    for place, time in times:
        if fits["."] == fits[","] == len(times) and ("," in time or "." in time):
            raise ValueError(
                f"{place}: {time} is ambiguous, since its mark could separate thousands or decimals. "
                "Save the times without thousands separators, or with more than three decimals."
            )
    return "," if fits[","] > fits["."] else "."


def _event(row: Row, units: dict[str, str], mark: str) -> Event:
    if not (rank := RANK.fullmatch(row["rank"])):
        raise ValueError(f"a rank is a whole number, 0 or more; got {row['rank'][:40]!r}.")
    start, end = (_seconds(row[time], units[time] or row.get("unit", ""), mark) for time in ("start", "end"))
    return Event(int(rank[1]), parse_action(row["action"]), start, end)


def _seconds(cell: str, unit: str, mark: str) -> float:
    if unit.casefold() not in PER_SECOND:
        raise ValueError(f"a unit is s, ms, us or ns; got {unit[:40]!r}.")
    if not NUMBERS[mark].fullmatch(cell):
        raise ValueError(f"a time is a number such as 0{mark}25; got {cell[:40]!r}.")
    return float(re.sub(rf"[^-+0-9eE{mark}]", "", cell).replace(",", ".")) / PER_SECOND[unit.casefold()]
