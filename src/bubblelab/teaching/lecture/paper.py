"""A quiz laid out for a black-and-white printer: the paper, and its key."""

from html import escape

from ...analysis.trace import Trace
from ...course.digests import digest
from ...schedules.schedule import Schedule
from .pages import page
from .questions import Part, Question, draw_quiz, label

CONVENTIONS = (
    "F3 is the forward of micro-batch 3, and B3 its backward. Rank 0 holds the first stage. "
    "Messages take no time. The bubble is idle time over total time, across all ranks. "
    "A rank holds a micro-batch's activation from the start of its forward to the end of its backward."
)
# Of a drawing, in its own units.
WIDTH = 720
MARGIN = 46  # for the ranks' names
ROW = 30
FILL = {"F": "#fff", "B": "#555"}
INK = {"F": "#000", "B": "#fff"}


def paper_and_key(seed: int) -> tuple[str, str]:
    """Both carry one code. The paper does not carry the seed, from which anyone could make the key."""
    questions = draw_quiz(seed)
    blank = _questions(questions, answered=False)
    code = digest(blank)[:6].upper()
    points = sum(question.points for question in questions)

    title = f"Pipeline parallelism: quiz {code}"
    paper = (
        f'<h1>{title}</h1>\n<p class="student"><span>Name</span><span>ID</span></p>\n'
        f"<p>{points} points. {CONVENTIONS}</p>\n{blank}"
    )
    key_title = f"Key to quiz {code}"
    key = (
        f"<h1>{key_title}</h1>\n<p>{points} points. Made with <code>--seed {seed}</code>; keep that from "
        f"students. Accept any equal fraction.</p>\n{_questions(questions, answered=True)}"
    )
    return page(title, paper, "quiz.css"), page(key_title, key, "quiz.css")


def _questions(questions: list[Question], answered: bool) -> str:
    lines = []
    for number, question in enumerate(questions, start=1):
        lines.append(f"<section>\n<h2>{number}. {question.title} ({question.points} points)</h2>")
        lines.append(f"<p>{escape(question.text)}</p>")
        if isinstance(question.shown, Trace):
            lines.append(_timeline(question.shown))
        if isinstance(question.shown, Schedule):
            lines.append(_rows(question.shown))
        lines += ['<ol type="a">', *(_part(part, answered) for part in question.parts), "</ol>\n</section>"]
    return "\n".join(lines)


def _part(part: Part, answered: bool) -> str:
    ask = f"<p>{escape(part.ask)} [{part.points}]</p>"
    if answered:
        return f'<li>{ask}<p class="answer"><b>{escape(part.answer)}.</b> {escape(part.reason)}</p></li>'
    return f'<li>{ask}<p class="blank"></p></li>'


def _rows(order: Schedule) -> str:
    lines = ["<table>"]
    for rank, row in enumerate(order.rows):
        cells = "".join(f'<td class="{action.kind}">{label(action)}</td>' for action in row)
        lines.append(f'<tr><th scope="row">rank {rank}</th>{cells}</tr>')
    return "\n".join([*lines, "</table>"])


def _timeline(trace: Trace) -> str:
    """Not `bl.plot`, which prints the bubble, tells kinds by colour, and has no line at each unit of time."""
    unit = (WIDTH - MARGIN - 8) / trace.makespan
    bottom = ROW * len(trace.rows)
    shapes = []
    for time in range(int(trace.makespan) + 1):
        x = MARGIN + time * unit
        shapes.append(f'<path d="M{x:.1f} 0V{bottom + 4}" stroke="#999" stroke-width="0.5"/>')
        shapes.append(_text(x, bottom + 12, str(time), size=10))
    shapes.append(_text((MARGIN + WIDTH) / 2, bottom + 28, "time", size=12))
    for rank, row in enumerate(trace.rows):
        top = rank * ROW + 3
        shapes.append(_text(MARGIN / 2 - 2, top + 12, f"rank {rank}", size=12))
        for event in row:
            left = MARGIN + event.start * unit
            width = (event.end - event.start) * unit
            kind = event.action.kind
            shapes.append(
                f'<rect x="{left:.1f}" y="{top}" width="{width:.1f}" height="24" '
                f'fill="{FILL[kind]}" stroke="#000"/>'
            )
            shapes.append(_text(left + width / 2, top + 12, label(event.action), size=11, ink=INK[kind]))
    opening = f'<svg viewBox="0 0 {WIDTH} {bottom + 36}" role="img" aria-label="{_in_words(trace)}">'
    return "\n".join([opening, *shapes, "</svg>"])


def _text(x: float, y: float, words: str, size: int, ink: str = "#000") -> str:
    return f'<text x="{x:.1f}" y="{y:g}" font-size="{size}" fill="{ink}">{words}</text>'


def _in_words(trace: Trace) -> str:
    """All that the picture says, for a student who takes the quiz with a screen reader."""
    sentences = []
    for rank, row in enumerate(trace.rows):
        events = ", ".join(f"{label(event.action)} from {event.start:g} to {event.end:g}" for event in row)
        sentences.append(f"Rank {rank}: {events}.")
    return " ".join(sentences)
