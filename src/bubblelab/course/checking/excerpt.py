"""Keep what an answer prints from burying the check's own message."""

import io
from collections import deque
from typing import TextIO

WIDTH = 300


class Excerpt(io.TextIOBase):
    """A stream that passes on its first lines at once, and its last when it is finished.

    The last lines matter, because they come from the case that failed.
    """

    def __init__(self, stream: TextIO, lines: int = 12) -> None:
        self.stream = stream
        self.lines = lines  # kept at each end
        self.count = 0
        self.last: deque[str] = deque(maxlen=self.lines)

    def write(self, text: str) -> int:
        for line in text.splitlines():
            shown = line if len(line) <= WIDTH else f"{line[:WIDTH]} ..."
            self.count += 1
            if self.count <= self.lines:
                print(shown, file=self.stream, flush=True)
            else:
                self.last.append(shown)
        return len(text)

    def finish(self) -> None:
        if self.count > 2 * self.lines:
            print(
                f"[Your code printed more. These are its first and last {self.lines} lines.]",
                file=self.stream,
            )
        while self.last:
            print(self.last.popleft(), file=self.stream, flush=True)
        self.count = 0
