"""Keep what an answer prints from burying the check's own message."""

import io
from collections import deque
from typing import TextIO

LINES = 12  # kept at each end
WIDTH = 300


class Excerpt(io.TextIOBase):
    """A stream that passes on its first lines at once, and its last when it is finished.

    The last lines matter, because they come from the case that failed.
    """

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream
        self.count = 0
        self.last: deque[str] = deque(maxlen=LINES)

    def write(self, text: str) -> int:
        for line in text.splitlines():
            shown = line if len(line) <= WIDTH else f"{line[:WIDTH]} ..."
            self.count += 1
            if self.count <= LINES:
                print(shown, file=self.stream, flush=True)
            else:
                self.last.append(shown)
        return len(text)

    def finish(self) -> None:
        if self.count > 2 * LINES:
            print(f"[Your code printed more. These are its first and last {LINES} lines.]", file=self.stream)
        while self.last:
            print(self.last.popleft(), file=self.stream, flush=True)
        self.count = 0
