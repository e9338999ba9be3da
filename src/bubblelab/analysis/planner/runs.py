"""Hold the planner against runs that were measured. docs/reference/planner.md describes their file."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from ...files import read_text
from ...spreadsheets import read_sheet
from .choices import ANY_RECOMPUTE, RECOMPUTE, best_of, options
from .cluster import GPU, Cluster
from .job import BatchShape, Job
from .layers import Split
from .layout import Layout
from .model import Model
from .presets import PRESETS
from .stages import Parallelism

PUBLISHED = Path(__file__).with_name("published.csv")
MAX_BYTES = 2**20
MAX_RUNS = 1000
FOR_READERS = ("", "framework", "note", "tokens_per_gpu_second", "tflops_per_gpu")
DECIMAL_COMMA = re.compile(r",(?!\d{3}$)")  # before three digits, it may mark the thousands
THOUSANDS = re.compile(r"[1-9]\d{0,2}\.\d{3}")
NEEDED = ("layers", "width", "heads", "vocabulary", "gpu", "gpus", "sequence", "batch", "tensor", "stages")


@dataclass(frozen=True)
class Run:
    id: str
    source: str
    job: Job
    options: tuple[Parallelism, ...]  # several, where the run leaves a choice unstated
    measured_seconds: float | None
    measured_gb: float | None
    unread: frozenset[str] = frozenset()  # the headings of its file that mean nothing here

    def estimate(self) -> Layout:
        """What is unstated is taken to have been chosen well."""
        return best_of(self.job, self.options)


def published_runs() -> list[Run]:
    """Training runs whose authors published their layout and their speed. NOTICE lists the sources."""
    return read_runs(PUBLISHED)


def read_runs(path: Path) -> list[Run]:
    sheet = read_sheet(read_text(path, MAX_BYTES), str(path), lambda cells: len({*_names(cells)} & {*NEEDED}))
    columns = _names(sheet.headings)
    if missing := [name for name in NEEDED if name not in columns]:
        raise ValueError(f"{path} has no column {', '.join(missing)} among the headings in row {sheet.line}.")
    if twice := [name for name in columns if name and columns.count(name) > 1]:
        raise ValueError(f"{path} has two columns called {twice[0]}.")
    filled = list(sheet.rows)
    if not 1 <= len(filled) <= MAX_RUNS:
        raise ValueError(f"{path} has {len(filled):,} runs; give 1 to {MAX_RUNS:,}.")
    runs = []
    for number, row in filled:
        try:
            if len(row) < len(columns) or any(row[len(columns) :]):
                raise ValueError(f"it has {len(row)} cells, and the heading has {len(columns)}.")
            runs.append(_run(_Cells(zip(columns, row)), f"row {number}"))
        except ValueError as error:
            raise ValueError(f"{path}, row {number}: {error}") from None
    return runs


def _names(headings: list[str]) -> list[str]:
    return ["_".join(heading.lower().replace("-", " ").split()) for heading in headings]


class _Cells(dict[str, str]):
    """Those of one row. An empty cell is one that the source does not state."""

    def __init__(self, cells: Iterable[tuple[str, str]]) -> None:
        super().__init__(cells)
        self.asked: set[str] = set()

    def text(self, name: str) -> str:
        self.asked.add(name)
        return self.get(name, "")

    def unread(self) -> frozenset[str]:
        """A column that nothing reads is passed over, unless it looks meant for one that is absent."""
        for name in self.keys() - self.asked:
            if meant := get_close_matches(name, self.asked - self.keys(), n=1, cutoff=0.8):
                raise ValueError(f"no column is called {name}; is it {meant[0]}?")
        return frozenset(self.keys() - self.asked - set(FOR_READERS))

    def number(self, name: str) -> float | None:
        try:
            value = float(DECIMAL_COMMA.sub(".", self[name])) if self.text(name) else None
        except ValueError:
            value = math.nan
        if value is not None and not 0 <= value < math.inf:
            raise ValueError(f"{name} must be a number such as 1024 or 2.5; got {self[name]!r:.40}.")
        return value

    def whole(self, name: str, default: int | None = None) -> int:
        value = self.number(name)
        if value is None:
            if default is None:
                raise ValueError(f"{name} is empty.")
            return default
        if not value.is_integer() or THOUSANDS.fullmatch(self[name]):
            raise ValueError(f"{name} must be a whole number, in digits alone; got {self[name]}.")
        return int(value)

    def count(self, name: str, default: int | None = None) -> int:
        value = self.whole(name, default)
        if value == 0 and self.get(name):
            raise ValueError(f"{name} must be at least 1.")
        return value

    def flag(self, name: str, default: bool) -> bool:
        words = {"1": True, "true": True, "0": False, "false": False, "": default}
        if (word := self.text(name).lower().removesuffix(".0")) not in words:
            raise ValueError(f"{name} must be 1 or 0; got {self[name]!r:.40}.")
        return words[word]

    def word(self, name: str, choices: tuple[str, ...]) -> str:
        if (word := self.text(name).lower()) not in ("", *choices):
            raise ValueError(f"{name} must be one of {', '.join(choices)}; got {self[name]!r:.40}.")
        return word


def _run(cells: _Cells, place: str) -> Run:
    figures: dict[str, Any] = {name: cells.number(name) for name in GPU._fields}
    node_size = cells.count("gpus_per_node", 8)
    cluster = Cluster(cells.count("gpus"), node_size=node_size, gpu=cells.text("gpu"), **figures)
    batch = BatchShape(cells.count("batch"), cells.count("sequence"), cells.count("microbatch", 0) or None)
    flash_attention = cells.flag("flash_attention", True)
    job = Job(
        _model(cells),
        cluster,
        batch,
        flash_attention,
        sequence_parallel=cells.flag("sequence_parallel", flash_attention),  # both came in 2022
        fp8=cells.word("precision", ("16-bit", "fp16", "bf16", "fp8")) == "fp8",
    )
    measured = cells.number("step_seconds") or None, cells.number("peak_memory_gb") or None
    run = Run(cells.text("id") or place, cells.text("source"), job, _options(cells, job), *measured)
    return replace(run, unread=cells.unread())


def _model(cells: _Cells) -> Model:
    usual = _usual_model(cells.text("model"), cells.count("width"), cells.count("heads"))
    experts = cells.whole("experts", usual.experts)
    head_size = cells.count("head_size", usual.head_size)
    return replace(
        usual,
        layers=cells.count("layers"),
        kv_heads=cells.count("kv_heads", usual.kv_heads),
        head_size=usual.head_size if usual.kv_latent else head_size,  # latent attention has several
        mlp=cells.count("hidden", usual.mlp),
        vocab=cells.count("vocabulary"),
        sequence=cells.count("sequence"),
        gated=cells.flag("gated", usual.gated),
        experts=experts,
        active_experts=cells.whole("experts_active", (usual.active_experts or None) if experts else 0),
        expert_mlp=cells.whole("expert_hidden", (usual.expert_mlp or None) if experts else 0),
        shared_experts=cells.whole("shared_experts", usual.shared_experts),
        dense_layers=cells.whole("dense_layers", usual.dense_layers),
    )


def _usual_model(name: str, width: int, heads: int) -> Model:
    """What stands in for empty cells: the preset of that name and shape, or else a plain decoder."""
    for key, preset in PRESETS.items():
        if _letters(key) in _letters(name) and (preset.hidden, preset.heads) == (width, heads):
            return replace(preset, name=name)
    return Model(name or "The model", 1, width, heads, heads, width // heads, 4 * width, 1, 1, gated=False)


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


def _options(cells: _Cells, job: Job) -> tuple[Parallelism, ...]:
    tensor = cells.count("tensor", 1)
    stages = cells.count("stages", 1)
    split = Split(
        tensor, cells.count("context", 1), cells.count("expert_parallel", 1), cells.count("expert_tensor", 1)
    )
    recompute = RECOMPUTE.get(cells.word("recompute", ("none", "selective", "full")), ANY_RECOMPUTE)
    chunks = cells.count("chunks", 0) or None
    choices = job, split, stages, cells.whole("zero", 1), recompute
    schedule, overlaps = cells.text("schedule"), cells.flag("expert_overlap", False)
    if schedule or not overlaps:
        found = list(options(*choices, chunks, schedule or None))
    else:
        found = list(options(*choices, chunks, "interleaved_overlap"))
        if chunks is None and 1 < stages <= job.model.layers // 2:
            found += options(*choices, 2, "dualpipe_v")
    chosen = tuple(_cut_evenly(option, job.model.layers) for option in found)
    replicas = job.cluster.gpus // (tensor * split.context * stages)
    if cells.count("replicas", replicas) != replicas:
        raise ValueError(f"replicas is {cells['replicas']}, but the GPUs and the layout leave {replicas}.")
    return chosen


def _cut_evenly(option: Parallelism, layers: int) -> Parallelism:
    """Where the layers divide, as every framework does unless told otherwise."""
    each, left_over = divmod(layers, option.stages * option.chunks)
    return option if left_over else option._replace(layers=(each,) * (option.stages * option.chunks))
