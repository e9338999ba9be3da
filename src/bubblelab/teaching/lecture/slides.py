"""Slides made from a lesson's own cells and saved outputs. No text is kept twice, and nothing is run."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from html import unescape
from pathlib import Path

import nbformat

from . import blocks
from .blocks import ROOM, Block
from .pages import page

KEYS = "→ next, ← back, F full screen"
LOOKS_AHEAD = re.compile(
    r"\b(below|next picture|is live|sliders?|drag|press|point at|look for)\b", re.IGNORECASE
)
LOOKS_BACK = re.compile(r"\b(picture|timeline|chart|plot|curve|panel|dot|arrow)s?\b")


@dataclass
class Slide:
    heading: str
    blocks: list[Block] = field(default_factory=list)

    def with_subject(self, block: Block) -> list[Block]:
        """What must be added for `block` to be understood here. A repeated picture is smaller."""
        shown = [each.html for each in self.blocks]
        wanted = [block]
        if subject := block.subject:
            wanted.insert(0, replace(subject, height=min(subject.height, ROOM / 2)))
        return [each for each in wanted if each.html not in shown]

    def has_room_for(self, block: Block) -> bool:
        if not self.blocks or not self.with_subject(block):
            return True
        # Whatever follows a question may answer it, so it waits for the next slide.
        if self.blocks[-1].role in ("question", "answer") or block.role == "answer":
            return False
        return sum(each.height for each in self.blocks + self.with_subject(block)) <= ROOM


def deck(lesson: Path, with_code: bool = True) -> str:
    slides = paginate(_blocks(lesson, with_code))
    title = slides[0].heading
    sections = []
    for number, slide in enumerate(slides, start=1):
        body = "\n".join(block.html for block in slide.blocks)
        sections.append(
            f'<section aria-label="Slide {number}">\n<h2>{slide.heading}</h2>\n'
            f'<div class="body">\n{body}\n</div>\n'
            f"<footer><span>{KEYS if number == 1 else title}</span>{number} / {len(slides)}</footer>\n"
            "</section>"
        )
    return page(unescape(re.sub("<.*?>", "", title)), "\n".join(sections), "slides.css", "slides.js")


def paginate(content: Iterator[Block]) -> list[Slide]:
    """Fill slides in the lesson's order. A heading starts a new one, and stays until the next heading."""
    slides: list[Slide] = []
    for block in content:
        if block.role == "heading":
            slides.append(Slide(block.html))
            continue
        if not slides or not slides[-1].has_room_for(block):
            slides.append(Slide(slides[-1].heading if slides else ""))
        slides[-1].blocks += slides[-1].with_subject(block)
    return slides


def _blocks(lesson: Path, with_code: bool) -> Iterator[Block]:
    cells = nbformat.read(lesson, as_version=4).cells
    if any(cell.cell_type == "code" and cell.source and cell.execution_count is None for cell in cells):
        raise ValueError(f"{lesson} has cells with no saved results; run all of it, and save it.")
    outputs = [list(blocks.from_outputs(cell)) if cell.cell_type == "code" else [] for cell in cells]
    pictures: list[Block] = []  # so far
    for cell, before, own, after in zip(cells, [[], *outputs], outputs, [*outputs[1:], []]):
        if cell.cell_type == "markdown":
            coming = next((block for block in after if block.role == "picture"), None)
            for at, block in enumerate(blocks.from_markdown(cell.source)):
                just_shown = before[-1] if before and at == 0 else None
                yield replace(block, subject=_subject(block, pictures, just_shown, coming))
        if cell.cell_type == "code" and with_code:
            yield from blocks.from_code(cell)
        yield from own
        pictures += [block for block in own if block.role == "picture"]


def _subject(
    block: Block, pictures: list[Block], just_shown: Block | None, coming: Block | None
) -> Block | None:
    """A notebook's reader scrolls to what a paragraph speaks of. An audience cannot."""
    if block.role not in ("prose", "question"):
        return None
    if pictures and re.search("first picture|picture at the top", block.html):
        return pictures[0]
    if coming and LOOKS_AHEAD.search(block.html):
        return coming
    if pictures and LOOKS_BACK.search(block.html):
        return pictures[-1]
    return just_shown
