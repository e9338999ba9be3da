"""Take a student's name out of what they wrote, so that the marker does not know whose it is."""

import re
import unicodedata
from collections.abc import Iterable

MASK = "[name]"
SIGNED = re.compile(
    r"^([#*_> -]*(?:full name|names?|authors?|student|(?:student )?id|student number)[*_ ]*:[*_]*)"
    r"[^;,.=/\n]{1,40}(?=[;,.]|$)",
    re.IGNORECASE | re.MULTILINE,
)
ADDRESS = re.compile(r"(?<![\w.+-])[\w.+-]+@[\w-]+(?:\.[\w-]+)*\.[a-z]{2,}\b")
WORD = r"(?<![^\W_]){}(?![^\W_])"
UMLAUT = "\N{COMBINING DIAERESIS}"
MOST_PARTS = 8
SHORTEST_JOINED = 7  # letters. A shorter name may join into a plain word, as Li Ke does.
SHORTEST_NUMBER = 4  # an ID of fewer digits cannot be told from a figure in the answer


def masked(text: str, names: Iterable[str]) -> str:
    """A name goes however it is spelt; one word alone only with a capital, since it may be a plain word.

    >>> masked("By LONG, Zoe (s001): a long wait of 12 ms.", ["Zoë Long", "s001", "12"])
    'By [name], [name] ([name]): a long wait of 12 ms.'
    """
    text = SIGNED.sub(rf"\1 {MASK}", ADDRESS.sub(MASK, unicodedata.normalize("NFC", text)))
    spellings = {spelling for name in names for spelling in _spellings(name.strip())}
    whole = {name for name in spellings if len(name) >= (SHORTEST_NUMBER if name.isdigit() else 2)}
    words = {word for name in whole if "@" not in name for word in re.findall(r"[^\W\d_]{2,}", name)}
    capitals = {form for word in words for form in (word[0].upper() + word[1:], word.title(), word.upper())}
    # A login such as jlong is no plain word, though a first name such as max may be the login too.
    plain = {
        name
        for name in whole
        if name.isalpha()
        and name.upper() != name.lower()  # a script with no capitals cannot tell a name from a word
        and not any(word.lower() in name.lower() and len(word) < len(name) for word in words)
    }
    for forms, flags in ((whole - plain, re.IGNORECASE), (capitals, re.NOFLAG)):
        for form in sorted(forms, key=lambda form: (-len(form), form)):
            text = re.sub(WORD.format(re.escape(form)), MASK, text, flags=flags)
    for pattern in sorted(pattern for name in whole if " " in name for pattern in _joined(name)):
        text = re.sub(WORD.format(pattern), MASK, text, flags=re.IGNORECASE)
    return text


def _joined(name: str) -> list[str]:
    """Patterns for how a file's name has it: long_zoe, ZoeLong."""
    parts = re.findall(r"[^\W_]+", name)[:MOST_PARTS]
    between = "[_.-]?" if len("".join(parts)) >= SHORTEST_JOINED else "[_.-]"
    return [between.join(parts[first:] + parts[:first]) for first in range(len(parts))]


def _spellings(name: str) -> set[str]:
    letters = unicodedata.normalize("NFD", name)
    plain = "".join(letter for letter in letters if not unicodedata.combining(letter))
    forms = {unicodedata.normalize("NFC", name), plain, letters.replace(UMLAUT, "e")}
    return forms | {re.sub("['’]", "", form) for form in forms}
