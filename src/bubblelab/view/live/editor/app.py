"""The editor: change a schedule's order, and see at once what that does to the step.

>>> editor = EditorApp(Schedule([["0F0", "0B0", "0F1", "0B1"], ["1F0", "1B0", "1F1", "1B1"]]))
>>> editor.trace.makespan
12.0
>>> editor.handle("move", {"action": "0F1", "place": 1})
>>> editor.trace.makespan
9.0
"""

import json
import math
import zlib
from dataclasses import asdict, replace

from ....analysis.costs import Costs, require_costs
from ....analysis.simulation import simulate
from ....analysis.trace import Trace
from ....arguments import require_count, require_positive
from ....schedules.actions import Action, ScheduleError
from ....schedules.catalog import title
from ....schedules.csv_format import parse_action
from ....schedules.memory import held_after_each
from ....schedules.schedule import Schedule
from ....schedules.stalls import Stall, stalls
from ....schedules.validation import validate_training
from ..pages.base import App, Json
from ..pages.blocks import notes_block, section, table_block, text_block
from . import edits, puzzles
from .board import running_board, stalled_board

MOST_ACTIONS = 2000
MOST_SENTENCES = 4  # of one kind, under the picture
SPLIT = {"event": "split", "label": "Split into I and W"}
JOIN = {"event": "join", "label": "Join into B"}


class EditorApp(App):
    """Events: "move" takes {"action": "0F1", "place": 1}; "split" and "join" take an action, such as "0B1";
    "paste" takes a whole schedule as CSV; "undo", "redo" and "reset" take nothing.
    """

    may_split = True

    def __init__(
        self, start: Schedule, costs: Costs | None = None, cap: float | None = None, edited: str = ""
    ) -> None:
        _require_editable(start)
        require_positive("max_activations", cap)
        self.start = start
        self.costs = _plain(costs)
        self.cap = None if cap in (None, math.inf) else float(cap or 0)
        self.costs.durations(start.virtual_stages)  # these two refuse costs that are for another size
        self.costs.scales(start.microbatches)
        self.start_trace = self._timed(start)
        self.schedule = start
        self.past: list[Schedule] = []
        self.undone: list[Schedule] = []
        if edited:
            self.handle("paste", edited)

    @property
    def trace(self) -> Trace | None:
        """The step as it stands, or None if it cannot finish."""
        return self._timed(self.schedule)

    def _timed(self, schedule: Schedule) -> Trace | None:
        return None if stalls(schedule) else simulate(schedule, self.costs)

    def set(self, name: str, value: object) -> None:
        if name == "undo":
            self._step(self.past, self.undone)
        elif name == "redo":
            self._step(self.undone, self.past)
        else:
            self._become(self._after(name, value))

    def _step(self, source: list[Schedule], target: list[Schedule]) -> None:
        if source:
            target.append(self.schedule)
            self.schedule = source.pop()

    def _become(self, schedule: Schedule) -> None:
        if schedule == self.schedule:
            return
        if schedule.pairs and not stalls(schedule):
            validate_training(schedule)  # the picture cannot show a deadlock that only a pair makes
        self.past.append(self.schedule)
        self.undone.clear()
        name = f"{title(self.start.name).removesuffix(' (edited)')} (edited)"
        self.schedule = self.start if schedule == self.start else replace(schedule, name=name)

    def _after(self, event: str, value: object) -> Schedule:
        if event == "reset":
            return self.start
        if event == "paste":
            return self._pasted(str(value))
        if event == "move" and isinstance(value, dict):
            rank, action = self._find(value.get("action"))
            place = require_count("An action's place", value.get("place"), least=0)
            row = edits.moved(self.schedule.rows[rank], action, place)
        elif event in ("split", "join"):
            rank, action = self._find(value)
            row = self._reshaped(self.schedule.rows[rank], action, event)
        else:
            raise ValueError(f"The editor cannot {event!r:.20} with {value!r:.40}.")
        return edits.with_row(self.schedule, rank, row)

    def _find(self, name: object) -> tuple[int, Action]:
        action = parse_action(str(name))
        for rank, row in enumerate(self.schedule.rows):
            if action in row:
                return rank, action
        raise ValueError(f"This schedule has no {action}.")

    def _reshaped(self, row: edits.Row, action: Action, event: str) -> edits.Row:
        self._require_splitting()
        if event == "split" and action.kind == "B":
            return edits.split(row, action)
        if event == "join" and action.kind in ("I", "W"):
            return edits.joined(row, action)
        raise ValueError(f"Only a B can be split, and only an I and its W joined; got {action}.")

    def _require_splitting(self) -> None:
        if not self.may_split:
            raise ValueError("In this puzzle every backward stays whole.")

    def _pasted(self, text: str) -> Schedule:
        pasted = Schedule.from_csv(text)
        _require_editable(pasted)
        if (pasted.placement, pasted.microbatches) != (self.start.placement, self.start.microbatches):
            raise ValueError("That text has other stages, ranks or micro-batches; open it with bl.edit.")
        if any(action.kind == "I" for row in pasted.rows for action in row):
            self._require_splitting()
        return pasted

    def page(self) -> Json:
        label = f"An editor for the schedule {title(self.start.name)}."
        return {"label": label, "blocks": self._blocks(self.trace)}

    def _blocks(self, trace: Trace | None) -> list[Json]:
        notes = [self.refusal]
        if trace:
            over = self._over_cap()
            board = running_board(trace, over)
            notes += _at_most([f"{a} takes rank {rank} over the cap of {self.cap:g}." for rank, a in over])
        else:
            found = stalls(self.schedule)
            board = stalled_board(self.schedule, self.costs, found)
            notes += _in_words(found)
        if self.start_trace:  # the axis does not shrink, so that a gain can be seen
            board["timeline"]["until"] = max(board["timeline"]["until"], self.start_trace.makespan)
        editor = {
            "type": "editor",
            "id": "editor",
            **board,
            "key": zlib.crc32(
                f"{type(self).__name__} {self.start.to_csv()} {self.costs} {self.cap}".encode()
            ),
            "par": None,
            "reshape": {"B": SPLIT, "I": JOIN, "W": JOIN} if self.may_split else {},
            "can": {"undo": bool(self.past), "redo": bool(self.undone), "reset": self.schedule != self.start},
            "text": self.schedule.to_csv(),
        }
        return [editor, notes_block("notes", notes), self._figures(trace)]

    def _over_cap(self) -> list[tuple[int, Action]]:
        """On each rank, the first forward that holds more than the cap."""
        over = []
        for rank, row in enumerate(self.schedule.rows):
            levels = held_after_each(action.kind for action in row)
            over += [(rank, a) for a, held in zip(row, levels) if held > (self.cap or math.inf)][:1]
        return over

    def _figures(self, trace: Trace | None) -> Json:
        def cells(shown: Trace | None) -> list[str]:
            if not shown:
                return ["never ends", "–", "–", "–"]
            figures = puzzles.STEP, puzzles.SPAN, puzzles.HELD
            step, span, held = (f"{figure.of(shown):g}" for figure in figures)
            return [step, f"{shown.bubble:.1%}", span, held]

        cap = f" (cap {self.cap:g})" if self.cap else ""
        columns = ["step time", "bubble", "longest span of a rank, start to end", f"most held{cap}"]
        rows = {"now": ("now", cells(trace)), "start": ("at the start", cells(self.start_trace))}
        return table_block("figures", columns, rows)

    def spec(self) -> Json:
        schedule = {"start": self.start.to_csv(), "name": self.start.name}
        limits = {"costs": asdict(self.costs), "cap": self.cap}
        return {"app": "editor", "arguments": schedule | limits | self._edits()}

    def _edits(self) -> Json:
        return {} if self.schedule == self.start else {"edited": self.schedule.to_csv()}


class PuzzleApp(EditorApp):
    """The editor, under a goal and above a verdict."""

    def __init__(self, number: int, edited: str = "") -> None:
        self.puzzle = puzzles.lookup(number)
        self.number = int(number)
        self.heading = f"Puzzle {number}: {self.puzzle.title}"
        self.may_split = self.puzzle.may_split
        super().__init__(self.puzzle.start, self.puzzle.costs, self.puzzle.cap, edited)

    @property
    def solved(self) -> bool:
        trace = self.trace
        return trace is not None and self.puzzle.solved_by(trace)

    def page(self) -> Json:
        trace = self.trace
        editor, notes, figures = self._blocks(trace)
        editor["par"] = self.puzzle.par if self.puzzle.score is puzzles.STEP else self.puzzle.deadline
        verdict = self.puzzle.verdict(trace) if trace else "Not yet: the step cannot finish."
        solved = self.solved
        blocks = [
            text_block("goal", [section(self.heading, paragraphs=[self.puzzle.goal])]),
            editor,
            notes_block("verdict", [] if solved else [verdict]),
            notes_block("solved", [verdict] if solved else []),
            notes,
            figures,
        ]
        return {"label": f"{self.heading}.", "blocks": blocks}

    def spec(self) -> Json:
        return {"app": "puzzle", "arguments": {"number": self.number} | self._edits()}


def open_editor(start: str, name: str, costs: Json, cap: float | None, edited: str = "") -> EditorApp:
    """The app that a spec's arguments describe."""
    return EditorApp(Schedule.from_csv(start, name), Costs(**costs), cap, edited)


def _require_editable(schedule: Schedule) -> None:
    if not isinstance(schedule, Schedule):
        raise ScheduleError(f"Expected a Schedule, such as bl.schedule('1f1b', 4, 8); got {schedule!r:.60}.")
    actions = sum(map(len, schedule.rows))
    if actions > MOST_ACTIONS:
        raise ScheduleError(
            f"The editor takes up to {MOST_ACTIONS:,} actions, and this schedule has {actions:,}; "
            "use fewer stages, micro-batches or chunks."
        )
    _require_whole_step(schedule)


def _require_whole_step(schedule: Schedule) -> None:
    """Raise ScheduleError at a fault that no change of order can mend, such as a missing action."""

    def one_at_a_time(action: Action) -> tuple[int, int, int]:
        along_the_path = action.stage if action.kind == "F" else -action.stage
        return action.microbatch, "FBBW".index(action.kind.replace("I", "B")), along_the_path

    validate_training(Schedule(sorted(row, key=one_at_a_time) for row in schedule.rows))


def _plain(costs: Costs | None) -> Costs:
    """The same costs in numbers that JSON has, which are neither fractions nor infinite."""
    fields = json.loads(json.dumps(asdict(require_costs(costs)), default=float))
    return Costs(**{name: value for name, value in fields.items() if value != math.inf})


def _in_words(found: list[Stall]) -> list[str]:
    sentences = [str(stall) for stall in found]
    if found[0].misplaced:
        return _at_most(sentences)
    return [" ".join(["Deadlock.", *sentences])]


def _at_most(sentences: list[str]) -> list[str]:
    more = len(sentences) - MOST_SENTENCES
    return sentences[:MOST_SENTENCES] + ([f"The picture marks {more} more."] if more > 0 else [])
