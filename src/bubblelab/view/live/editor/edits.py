"""The three changes that the editor makes to a row. None adds or loses any work.

>>> row = (Action(0, "F", 0), Action(0, "B", 0), Action(0, "F", 1), Action(0, "B", 1))
>>> print(*moved(row, Action(0, "F", 1), place=1))
0F0 0F1 0B0 0B1
>>> print(*split(row, Action(0, "B", 0)))
0F0 0I0 0W0 0F1 0B1
>>> joined(split(row, Action(0, "B", 0)), Action(0, "W", 0)) == row
True
"""

from itertools import pairwise

from ....schedules.actions import Action
from ....schedules.pairs import overlapped_pairs
from ....schedules.schedule import Schedule

Row = tuple[Action, ...]


def with_row(schedule: Schedule, rank: int, row: Row) -> Schedule:
    """A pair stays while its two actions are neighbours. In a V, the pairs follow from the new order."""
    edited = Schedule(row if other == rank else old for other, old in enumerate(schedule.rows))
    if overlapped_pairs(edited):
        return edited
    neighbours = {two for each in edited.rows for two in pairwise(each)}
    return Schedule(edited.rows, pairs=dict(neighbours & schedule.pairs.items()))


def moved(row: Row, action: Action, place: int) -> Row:
    """`row` with `action` at the index `place`."""
    others = [other for other in row if other != action]
    return (*others[:place], action, *others[place:])


def split(row: Row, backward: Action) -> Row:
    """`row` with an I and its W where the B was."""
    place = row.index(backward)
    return (*row[:place], backward._replace(kind="I"), backward._replace(kind="W"), *row[place + 1 :])


def joined(row: Row, half: Action) -> Row:
    """`row` with a B where the I was, and without the W. `half` is either of the two."""
    input_half = half._replace(kind="I")
    weight_half = half._replace(kind="W")
    whole = half._replace(kind="B")
    return tuple(whole if action == input_half else action for action in row if action != weight_half)
