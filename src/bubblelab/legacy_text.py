"""Text that is not Unicode does not name its encoding. Judge whether it is Windows-1252, Notepad's "ANSI"."""

import re

# A word's last letter and the punctuation after it, as in “CAFÉ” or „Gruß“, can be valid UTF-8 by accident.
PUNCTUATION = rb"[\x85\x91-\x94\x96\x97\x99\x9b\xa0\xab\xae\xbb]"
ACCIDENT = re.compile(rb"(?<=[A-Z\x80-\xff])[\xc3-\xde]%b|[\xdf-\xf4]%b+" % (PUNCTUATION, PUNCTUATION))
# Read as Windows-1252, another script is accents alone, and Polish has signs inside its words.
GARBLED = re.compile(r"(?<![A-Za-zÀ-ÿ])[À-ÖØ-öø-ÿ]{3,}(?![A-Za-z])|[A-Za-zÀ-ÿ][¡£¤¥¦¨¬¯³¸¹¼¾¿‚ƒ‡ˆ‰][a-zà-ÿ]")
ALPHABETS = {
    "Catalan": "àçèéíïòóúü",
    "Danish and Norwegian": "åæéø",
    "Dutch": "áèéëïóöü",
    "Finnish and Swedish": "åäéö",
    "French": "àâçèéêëîïôœùûüÿ",
    "German": "äéößü",
    "Icelandic": "áæðéíóöúýþ",
    "Italian": "àèéìòóù",
    "Portuguese": "àáâãçéêíóôõúü",
    "Spanish": "áéíñóúü",
}
SAMPLE = 2**20  # characters that are enough to judge by


def holds_utf8(data: bytes) -> bool:
    """Is any character written in UTF-8? Then the file is UTF-8 with some damage."""
    return not ACCIDENT.sub(b"?", data).decode(errors="ignore").isascii()


def is_garbled(text: str) -> bool:
    """Is this, read as Windows-1252, plainly in another encoding?"""
    words = [word for word in text[:SAMPLE].split() if not word.isascii()]
    return sum(1 for word in words if GARBLED.search(word)) > len(words) / 5


def fits_one_language(text: str) -> bool:
    """Czech or Turkish read as Windows-1252 has a mix of letters that no Western language has."""
    sample = text[:SAMPLE].lower()
    letters = {letter for letter in set(sample) if letter.isalpha() and not letter.isascii()} - set("ªºµ")
    return not GARBLED.search(sample) and any(letters <= set(alphabet) for alphabet in ALPHABETS.values())
