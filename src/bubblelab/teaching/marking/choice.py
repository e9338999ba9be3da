"""Choose among one student's notebooks of one lab, and withhold the marks that another might better."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from .grade import Grade

ANOTHER = "(Another of their notebooks has this:)"
LATE = "(A notebook that they handed in late has this:)"


def better(grades: Sequence[Grade], late: Collection[Grade] = ()) -> Grade:
    """The one with the most points, with a note that names the others. Those that are `late` lose a tie."""
    best, *others = sorted(grades, key=lambda each: _merit(each, each in late), reverse=True)
    if not others:
        return best
    if best in late:  # to call only the others late would say that this one was not
        late = ()
    left = ", ".join(f"{each.submission} ({_outcome(each)})" for each in others)
    notes = [f"Of {len(grades)} notebooks, the best counts: {best.submission}. Not counted: {left}."]
    if not best.written and (source := next((each for each in others if each.written), None)):
        written = f"{LATE}\n\n{source.written}" if source in late else source.written
        best = replace(best, written=written, earlier_question=source.earlier_question)
        notes.append(f"The written answer is from {source.submission}.")
    for other in others:  # nothing says which is the final one, so the marker sees each
        if other.written not in best.written:
            heading = LATE if other in late else ANOTHER
            best = replace(best, written=f"{best.written}\n\n{heading}\n\n{other.written}")
    if best.total < best.possible:
        # A copy that could not be graded in full may be the better one.
        fault = next((each.fault for each in grades if each.fault), "")
        best = replace(best, fault=fault, regrade=any(each.regrade for each in grades))
    for other in others:
        best = with_rival(best, other, f"{other.submission} may earn more. {other.doubt}")
        theirs = {mark.name: mark.points for mark in other.marks}
        if split := [mark.name for mark in best.marks if theirs.get(mark.name, 0) > mark.points]:
            best = doubted(
                best, f"{other.submission} earns more for this, so the work may be in both.", split
            )
    return replace(best, notes=(*best.notes, *notes))


def with_rival(grade: Grade, rival: Grade, why: str) -> Grade:
    """If `rival` may have the higher total, each mark that it may better is in doubt."""
    most = at_most(rival)
    if round(sum(most.values()), 2) <= grade.total:
        return grade
    return doubted(
        grade, why, [mark.name for mark in grade.marks if most.get(mark.name, mark.possible) > mark.points]
    )


def at_most(grade: Grade) -> dict[str, float]:
    """What each exercise may yet earn."""
    return {mark.name: mark.possible if mark.doubt or grade.fault else mark.points for mark in grade.marks}


def doubted(grade: Grade, why: str, names: Sequence[str] | None = None) -> Grade:
    """With no mark for these exercises, or for any."""
    marks = tuple(
        replace(mark, doubt=f"{mark.doubt} {why}".strip()) if names is None or mark.name in names else mark
        for mark in grade.marks
    )
    return replace(grade, marks=marks, regrade=True)


def _merit(grade: Grade, is_late: bool) -> tuple[bool, float, bool, bool, bool, int]:
    return not grade.fault, grade.total, not is_late, not grade.doubt, not grade.regrade, len(grade.written)


def _outcome(grade: Grade) -> str:
    if grade.fault:
        return "not graded"
    return f"{'at least ' if grade.doubt else ''}{grade.total:g} points"
