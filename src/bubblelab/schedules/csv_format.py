"""PyTorch's compute-only CSV: one row a rank, one action a cell, such as `0F0` or `5I3`.

>>> parse_rows("0F0,0SEND_F0,0B0")
[[Action(stage=0, kind='F', microbatch=0), Action(stage=0, kind='B', microbatch=0)]]
"""

import re
from collections.abc import Iterable

from .actions import Action, ScheduleError
from .limits import require_size

ACTION = re.compile(r"([0-9]{1,9})\s*([FBIW])\s*([0-9]{1,9})")
# PyTorch derives these from the compute actions, and so does the transport.
NOT_COMPUTE = re.compile(r"[0-9]+(REDUCE_GRAD|UNSHARD|RESHARD|(SEND|RECV)_[FB][0-9]+)")
OVERLAPPED = re.compile(r"\(([^()]*)\)OVERLAP_F_B")
SPACED_ACTION = re.compile(r"(?<![0-9A-Z])([0-9]+) *([FBIW]) *([0-9]+)")
COMMENT = re.compile(r"#(?!REF!|NAME\?|VALUE!|N/A).*")  # those are a spreadsheet's errors
SEPARATORS = re.compile(r"""[,;|\s"']+""")


def parse_action(cell: str) -> Action:
    match = ACTION.fullmatch(cell.strip().upper())
    if not match:
        raise ScheduleError(
            f"{cell[:40]!r} is not an action; write virtual stage, F, B, I or W, and micro-batch, as in 0F3."
        )
    return Action(int(match[1]), match[2], int(match[3]))


def parse_rows(text: str) -> list[list[Action]]:
    """Read the rows, however a spreadsheet separated, quoted or padded the cells."""
    rows = []
    actions = 0
    for number, line in enumerate(text.lstrip("\ufeff").upper().splitlines(), start=1):
        if line.lstrip(' "').startswith(("SEP=", "```")):
            continue
        line = COMMENT.sub("", line)
        line = SPACED_ACTION.sub(r"\1\2\3", OVERLAPPED.sub(r"\1", line))
        cells = [cell for cell in SEPARATORS.split(line) if cell and not NOT_COMPUTE.fullmatch(cell)]
        actions += len(cells)
        require_size(actions)
        try:
            row = [parse_action(cell) for cell in cells]
        except ScheduleError as error:
            raise ScheduleError(f"Line {number}: {error}") from None
        if row:
            rows.append(row)
    if not rows:
        raise ScheduleError("The CSV holds no actions; it needs one row a rank, such as 0F0,0B0.")
    return rows


def format_rows(rows: Iterable[Iterable[Action]]) -> str:
    return "".join(",".join(map(str, row)) + "\n" for row in rows)
