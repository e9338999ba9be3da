"""Tell a notebook that was only run from one that was edited, by a fingerprint of what was handed out."""

import hashlib
import json
from pathlib import Path

from ...files import read_json, read_text, replacing

RECORD = ".bubblelab-origins.json"
VERSION = 1
RELEASED = Path(__file__).with_name("origins-0.1.0.json")  # that release left no record in its copies

# Metadata that an editor writes unasked. Stored fingerprints depend on this set.
EDITORS_OWN = {
    *("kernelspec", "language_info", "widgets", "colab", "vscode"),
    *("collapsed", "scrolled", "jupyter", "jp-MarkdownHeadingCollapsed", "trusted", "editable"),
    *("execution", "ExecuteTime", "executionInfo", "id", "outputId"),
}
BLANK: list[object] = [[], {}, {"slide_type": ""}]  # what JupyterLab's property inspector leaves behind

Origins = dict[str, str]  # a notebook's path in the folder, and its fingerprint as it was handed out


def fingerprint(path: Path) -> str | None:
    """A hash of all that a person can write in a notebook. None if the file is no readable notebook."""
    try:
        notebook = json.loads(read_text(path))
        written: list[object] = [_chosen(notebook["metadata"])]
        for cell in notebook["cells"]:
            source = "".join(cell["source"])
            attachments = cell.get("attachments") or None
            if source.strip() or attachments:  # running the last cell adds an empty one
                written.append([cell["cell_type"], source, attachments, _chosen(cell["metadata"])])
    except (ValueError, OSError, KeyError, TypeError, AttributeError, RecursionError):
        return None
    return hashlib.sha256(json.dumps(written, sort_keys=True).encode()).hexdigest()


def _chosen(metadata: dict[str, object]) -> dict[str, object]:
    return {key: value for key, value in metadata.items() if key not in EDITORS_OWN and value not in BLANK}


def read_origins(path: Path) -> Origins:
    """Empty if the record is missing or damaged, so that more notebooks count as edited and are kept."""
    try:
        record = read_json(path)
        is_newer = record["version"] > VERSION
        origins = {} if is_newer else dict(record["notebooks"])
    except (ValueError, KeyError, TypeError):
        return {}
    if is_newer:
        raise ValueError(f"{path} comes from a newer bubblelab; upgrade this one.")
    return {name: origin for name, origin in origins.items() if isinstance(origin, str)}


def write_origins(path: Path, origins: Origins) -> None:
    record = {"version": VERSION, "notebooks": origins}
    with replacing(path) as draft:
        draft.write_text(json.dumps(record, indent=1, sort_keys=True) + "\n", encoding="utf-8")
