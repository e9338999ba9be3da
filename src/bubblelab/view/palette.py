"""The course's colours, for still figures and live ones alike. Standard library only."""

Colour = tuple[float, float, float]

# Okabe and Ito's colours, which stay apart under the common kinds of colour blindness.
BLUE = "#0072B2"
ORANGE = "#E69F00"
GREEN = "#009E73"
RED = "#D55E00"
PINK = "#CC79A7"
SKY = "#56B4E9"
# Greys, from the darkest.
INK = "#1F2933"
MUTED = "#616E7C"
RULE = "#C3CAD2"
FAINT = "#ECEFF2"
CLEAR = "#00000000"

HUES = {"F": BLUE, "B": ORANGE, "I": ORANGE, "W": GREEN}
CYCLE = (BLUE, ORANGE, GREEN, PINK, SKY, RED, INK)


def shade(kind: str, chunk: int = 0, chunks: int = 1) -> Colour:
    """The kind's hue: in full for a rank's first chunk, and paler for each later one."""
    white = chunk * min(0.55, 0.7 / max(1, chunks - 1))
    red, green, blue = (part + (1 - part) * white for part in _rgb(HUES[kind]))
    return red, green, blue


def css(colour: Colour) -> str:
    return "#" + bytes(round(255 * part) for part in colour).hex()


def ink_on(fill: Colour) -> str:
    """White or dark text, whichever reads better on `fill`."""
    red, green, blue = fill
    return "#ffffff" if 0.30 * red + 0.59 * green + 0.11 * blue < 0.5 else INK


def _rgb(colour: str) -> list[float]:
    return [byte / 255 for byte in bytes.fromhex(colour.removeprefix("#"))]
