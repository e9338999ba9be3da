"""Find a student's written answer: all the prose that they added to the notebook, wherever they put it."""

import ast
import re

from ...course.handout.links import wordings
from ...course.notebook import Notebook, NotebookCell
from ...course.running.released import released_openings
from ...course.statements import statements_of

QUESTION = re.compile(r"#+ Written question")
SENTENCE = re.compile(r"(?:\w+\W+){4}\w")


def written_answer(submission: Notebook, course: Notebook) -> str:
    handed_out = {wording for text in course.texts("markdown") for wording in wordings(text)}
    for text in submission.texts("markdown"):
        handed_out |= released_openings(text, "markdown")
    given_lines = {line.strip() for text in course.texts("code") for line in text.splitlines()}
    found, comments = [], []
    is_below_the_question = False
    for cell in submission.cells:
        text = _own_words(cell, handed_out)
        if cell.kind == "code":
            released = "\n".join(released_openings(cell.text, "code")).splitlines()
            given = given_lines | {line.strip() for line in released}
            lines = _prose_in_code(text, is_below_the_question).splitlines()
            comments += [line for line in map(str.strip, text.splitlines()) if line not in given]
            text = "\n".join(line for line in lines if line.strip() not in given)
        found.append(text)
        is_below_the_question |= "question" in cell.tags or bool(QUESTION.match(cell.text))
    answer = "\n\n".join(text for text in found if text.strip()).strip()
    comments = [line for line in comments if line.startswith("#") and line not in answer]
    if is_short(answer) and any(map(_has_a_sentence, comments)):
        return "\n".join([answer, *comments]).strip()
    return answer


def is_short(prose: str) -> bool:
    """It may be only a name or "see the PDF", so the marker is also shown where else the answer could be."""
    return len(prose.split()) < 25


def _has_a_sentence(text: str) -> bool:
    return bool(SENTENCE.search(text[:200]))


def _own_words(cell: NotebookCell, handed_out: set[str]) -> str:
    for text in sorted(handed_out, key=len, reverse=True):
        if text and cell.text.startswith(text):
            return cell.text.removeprefix(text)
    return "" if cell.states else cell.text  # the instructor may have reworded that since


def _prose_in_code(code: str, is_below_the_question: bool) -> str:
    """A cell of words alone. Below the question, also one that is no Python, or has words beside code."""
    try:
        body = [statement.node for statement in statements_of(code)]
    except SyntaxError:
        return code if is_below_the_question else ""
    if all(isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) for node in body):
        return code
    if not is_below_the_question or any(isinstance(node, ast.FunctionDef | ast.ClassDef) for node in body):
        return ""
    strings = [node.value for each in body for node in ast.walk(each) if isinstance(node, ast.Constant)]
    has_words = "#" in code or any(isinstance(each, str) and _has_a_sentence(each) for each in strings)
    return code if has_words else ""
