"""A schedule is data: for each rank, an ordered list of actions.

>>> schedule = Schedule([["0F0", "0F1", "0B0", "0B1"], ["1F0", "1B0", "1F1", "1B1"]])
>>> schedule
<Schedule custom: S=2, M=2, v=1>
>>> schedule.rows[1][2]
Action(stage=1, kind='F', microbatch=1)
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from numbers import Integral

from .actions import KINDS, Action, ScheduleError
from .csv_format import format_rows, parse_action, parse_rows, require_rising_losses

Cell = Action | tuple[int, str, int] | str
WHOLE = (int, Integral)  # Integral lets in NumPy's integers, but is slow to ask about, so int comes first


@dataclass(frozen=True, init=False, repr=False)
class Schedule:
    """`rows[rank]` is what that rank does, in order. A cell may be given as `"0F3"` or `(0, "F", 3)`.

    `pairs` gives, for a forward that is overlapped, the backward that follows it in its row.
    """

    rows: tuple[tuple[Action, ...], ...]
    name: str = field(compare=False)
    pairs: dict[Action, Action] = field(compare=False)

    def __init__(
        self,
        rows: Iterable[Iterable[Cell]],
        name: str = "custom",
        pairs: Mapping[Action, Action] | None = None,
    ) -> None:
        if not isinstance(rows, Iterable):
            raise ScheduleError(f"A Schedule takes a list of actions for each rank; got {rows!r:.60}.")
        object.__setattr__(self, "rows", tuple(_as_row(rank, row) for rank, row in enumerate(rows)))
        object.__setattr__(self, "name", name)
        object.__setattr__(self, "pairs", _as_pairs(self.rows, pairs) if pairs else {})

    @classmethod
    def from_csv(cls, text: str, name: str = "custom") -> "Schedule":
        """Read PyTorch's compute-only CSV. The result is not yet validated."""
        if not isinstance(text, str):
            raise ScheduleError(f"from_csv takes the text of a CSV file; got {type(text).__name__}.")
        rows, pairs = parse_rows(text)
        return cls(rows, name, pairs)

    def to_csv(self) -> str:
        return format_rows(self.rows, self.pairs)

    def torchtitan_schedule(self) -> str:
        """The `pipeline_parallel_schedule` to give with the CSV. It places the stages; the CSV does not."""
        require_rising_losses(self.rows, self.virtual_stages - 1)
        ranks = list(range(self.stages))
        if self.placement == dict(enumerate(ranks * self.chunks)):
            return "PipelineScheduleMulti"
        if self.placement == dict(enumerate(ranks + ranks[::-1])):
            return "ZBVZeroBubble"
        holders = [rank for _, rank in sorted(self.placement.items())]
        raise ScheduleError(
            "torchtitan places virtual stages in whole loops over the ranks, or in one V; these are on "
            f"ranks {holders!s:.60}. Place them one of those ways, or run them with bl.to_pytorch."
        )

    @property
    def stages(self) -> int:
        """S, the number of ranks."""
        return len(self.rows)

    @cached_property
    def microbatches(self) -> int:
        return 1 + max((action.microbatch for row in self.rows for action in row), default=-1)

    @cached_property
    def placement(self) -> dict[int, int]:
        """The rank that holds each virtual stage."""
        return {action.stage: rank for rank, row in enumerate(self.rows) for action in row}

    @property
    def virtual_stages(self) -> int:
        return 1 + max(self.placement, default=-1)

    @property
    def chunks(self) -> int:
        """v, the most virtual stages that any one rank holds."""
        return max(Counter(self.placement.values()).values(), default=0)

    @cached_property
    def forwards_only(self) -> bool:
        """True for an order that evaluates or serves a model, and so cannot train it."""
        return all(action.kind == "F" for row in self.rows for action in row)

    def __repr__(self) -> str:
        return f"<Schedule {self.name}: S={self.stages}, M={self.microbatches}, v={self.chunks}>"


def _as_pairs(rows: Iterable[Iterable[Action]], pairs: Mapping[Action, Action]) -> dict[Action, Action]:
    neighbours = (two for row in rows for two in pairwise(row))
    found = {f: b for f, b in neighbours if (f.kind, b.kind) == ("F", "B") and pairs.get(f) == b}
    if len(found) < len(pairs):
        stray = next(forward for forward in pairs if forward not in found)
        raise ScheduleError(
            f"A pair is a forward and the B that follows it in its row; got {stray!r} and {pairs[stray]!r}."
        )
    return found


def _as_row(rank: int, row: Iterable[Cell]) -> tuple[Action, ...]:
    if isinstance(row, str) or not isinstance(row, Iterable):
        raise ScheduleError(f"Rank {rank}'s row must be a list of actions; got {row!r:.60}.")
    return tuple(_as_action(rank, cell) for cell in row)


def _as_action(rank: int, cell: Cell) -> Action:
    if isinstance(cell, str):
        return parse_action(cell)
    if isinstance(cell, (tuple, list)) and len(cell) == 3:
        stage, kind, m = cell
        if kind in KINDS and isinstance(stage, WHOLE) and isinstance(m, WHOLE) and stage >= 0 and m >= 0:
            if type(cell) is Action and type(stage) is int and type(m) is int:
                return cell
            return Action(int(stage), kind, int(m))
    raise ScheduleError(f"Rank {rank} has {cell!r:.60}, which is not an action such as '0F3' or (0, 'F', 3).")
