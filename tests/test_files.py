import warnings

import pytest

from bubblelab.files import decode

WESTERN = [
    "„Gruß“",
    "“CAFÉ”",
    "»Spaß« und „Maß…“",
    "«\xa0café\xa0» et “passé…”",
    "“IRMÃ” e ação",
    "¿Qué año? ¡Sí! 1º",
    "Það þýðir já",
    "5 m³, 20 °C, £3 – it’s",  # noqa: RUF001
]
OTHERS = [
    ("Привет, мир! Это конвейер.", "cp1251"),
    ("Привет, мир! Это конвейер.", "koi8-r"),
    ("Zażółć gęślą jaźń", "cp1250"),
    ("Mały kot był w domu", "cp1250"),
    ("Příliš mnoho práce a čaje", "cp1250"),
    ("Árvíztűrő tükörfúrógép", "cp1250"),
    ("Dobar dan, đače, kuća", "cp1250"),
    ("Καλημέρα κόσμε", "cp1253"),
    ("Günaydın, çalışkan öğrenci", "cp1254"),  # noqa: RUF001
    ("שלום עולם", "cp1255"),
    ("流水线并行训练", "gbk"),
    ("パイプライン並列", "shift_jis"),
    ("Déjà vu à l'école", "mac-roman"),
    ("Déjà vu, schön", "cp850"),
]


@pytest.mark.parametrize("text", WESTERN)
def test_windows_1252_is_read_with_no_warning(text):
    with warnings.catch_warnings(action="error"):
        assert decode(text.encode("cp1252"), "a.txt") == text


@pytest.mark.parametrize(("text", "encoding"), OTHERS)
def test_another_encoding_is_never_misread_in_silence(text, encoding):
    with warnings.catch_warnings(action="error"), pytest.raises((ValueError, UserWarning), match="UTF-8"):
        decode(text.encode(encoding), "a.txt")


def test_a_western_text_of_several_languages_is_still_read():
    with pytest.warns(UserWarning, match="read as Windows-1252"):
        assert decode("Señor Møller".encode("cp1252"), "a.txt") == "Señor Møller"


@pytest.mark.parametrize("text", ["café", "“quoted”", "są", "Привет", "A\xa0B", "À Ôrléans", "流水线"])
def test_damaged_utf_8_is_not_taken_for_windows_1252(text):
    with pytest.raises(ValueError, match="damaged"):
        decode(text.encode() + b" \xe9 ", "a.txt")
