"""A model and a cluster in; ranked layouts and their settings out."""

import json
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from ....analysis.planner import as_model, plan
from ....analysis.planner.cluster import GPUS, Cluster
from ....analysis.planner.layout import Layout
from ....analysis.planner.model import Model
from ....analysis.planner.presets import PRESETS
from ....analysis.trace import Trace
from ..pages.base import App, Json, on_slider
from ..pages.blocks import choice, controls_block, notes_block, section, stepper, table_block, text_block
from ..pages.charts import Axis, Bar, Chart, chart_block, from_zero, numbered
from ..pages.timeline import timeline_block

MOST_GPUS = 16_384
MOST_ROWS = 8
MOST_BOXES = 4096  # in the timeline
MEMORY_LABELS = ("weights", "grads", "optimizer", "activations", "other")
SEQUENCES = [2**power for power in range(7, 18)]

# For each field of Cluster: its label, and the values that its slider stops at.
SLIDERS: dict[str, tuple[str, Sequence[float]]] = {
    "gpus": ("GPUs", [2**power for power in range(MOST_GPUS.bit_length())]),
    "memory_gb": ("GB a GPU", [8, 16, 24, 32, 40, 48, 80, 96, 141, 192]),
    "node_size": ("GPUs a node", [1, 2, 4, 8, 16, 32, 64]),
    "node_link_gb_s": ("node link, GB/s", [16, 32, 64, 150, 300, 450, 900]),
    "network_gb_s": ("network, GB/s", [0.1, 0.25, 0.5, 1, 2.5, 5, 12.5, 25, 50, 100, 300]),
}

# Each column's heading, and its text.
COLUMNS: dict[str, Callable[[Layout], str]] = {
    "layout": lambda each: layout_name(each),
    "M × size": lambda each: f"{each.microbatches} × {each.microbatch}",
    "GB on a GPU": lambda each: f"{each.memory_gb:.1f}",
    "bubble": lambda each: f"{each.bubble:.1%}",
    "MFU": lambda each: f"{each.mfu:.1%}",
    "step, s": lambda each: f"{each.step_seconds:.2f}",
}


class PlannerApp(App):
    """`model` is a preset's name, a Model, or a Model's fields. `machines` are further fields of Cluster."""

    def __init__(
        self,
        model: str | Model | Mapping[str, Any] = "llama3-70b",
        gpus: int = 64,
        sequence: int | None = None,
        **machines: Any,
    ) -> None:
        if isinstance(model, Mapping):
            model = Model(**{**model, "notes": tuple(model.get("notes", ()))})
        model = as_model(model)
        self._models = {**PRESETS} if model in PRESETS.values() else {**PRESETS, "yours": model}
        self._rank(model, Cluster(gpus, **machines), sequence)
        self._start = self.values()  # these stay among the sliders' stops

    def _rank(self, model: Model, cluster: Cluster, sequence: int | None) -> None:
        if (gpus := cluster.gpus) > MOST_GPUS:
            raise ValueError(
                f"explore_plan takes up to {MOST_GPUS:,} GPUs; got {gpus:,}. bl.plan takes more."
            )
        self.plan = plan(model, cluster, sequence=sequence)
        self.layouts = self.plan.layouts[:MOST_ROWS]
        self.row = 1  # after a new ranking the old number would point at another layout

    def values(self) -> dict[str, Any]:
        cluster = {name: getattr(self.plan.cluster, name) for name in SLIDERS}
        return {
            "model": self.plan.model,
            "sequence": self.plan.batch.length,
            "gpu": self.plan.cluster.gpu,
            **cluster,
            "row": self.row,
        }

    def set(self, name: str, value: Any) -> None:
        model, cluster, sequence = self.plan.model, self.plan.cluster, self.plan.batch.length
        if name == "model":
            self._rank(self._model(value), cluster, None)
        elif name == "sequence":
            self._rank(model, cluster, value)
        elif name == "gpu":
            self._rank(model, Cluster(cluster.gpus, node_size=cluster.node_size, gpu=value), sequence)
        elif name in SLIDERS:
            self._rank(model, replace(cluster, **{name: value}), sequence)
        elif name == "row":
            self.row = int(on_slider(name, value, 1, max(1, len(self.layouts))))
        else:
            super().set(name, value)

    def _model(self, wanted: object) -> Model:
        for key, model in self._models.items():
            if wanted in (key, model):
                return model
        raise ValueError(f"There is no model called {wanted!r:.60}; choose from {', '.join(self._models)}.")

    def _model_key(self) -> str:
        return next(key for key, model in self._models.items() if model == self.plan.model)

    def spec(self) -> Json:
        key = self._model_key()
        arguments = self.values() | {"model": key if key in PRESETS else asdict(self.plan.model)}
        del arguments["row"]
        return {"app": "planner", "arguments": arguments}

    def _summary(self) -> str:
        cluster = self.plan.cluster
        job = f"{self.plan.model.name} on {cluster.gpus:,} GPUs of {cluster.memory_gb:g} GB"
        if not self.layouts:
            return f"No layout fits {job}."
        best = f"{layout_name(self.layouts[0])}, at {self.layouts[0].step_seconds:.2f} s"
        return f"Estimated step time and memory of layouts for {job}. The quickest is {best}."

    def page(self) -> Json:
        notes = [self.refusal, *self.plan.model.notes, self.plan.reason]
        blocks = [controls_block("controls", self._controls()), notes_block("notes", notes)]
        if self.layouts:
            blocks.append(chart_block("charts", self.charts(), {}))
            blocks += [self._table(), self._timeline(), self._settings()]
        return {"label": self._summary(), "blocks": blocks}

    def _controls(self) -> list[Json]:
        values = self.values()
        models = [(key, model.name) for key, model in self._models.items()]
        lengths = [*SEQUENCES, self.plan.model.sequence]
        controls = [
            choice("model", "model", self._model_key(), models),
            choice("gpu", "GPU", values["gpu"], [(name, name.upper()) for name in GPUS]),
            stepper("sequence", "sequence length", values["sequence"], lengths),
        ]
        for name, (label, stops) in SLIDERS.items():
            controls.append(stepper(name, label, values[name], [*stops, self._start[name]]))
        rows = [(row, f"{row}. {layout_name(each)}") for row, each in enumerate(self.layouts, start=1)]
        if rows:
            controls.append(choice("row", "show row", self.row, rows))
        return controls

    @property
    def chosen(self) -> Layout:
        return self.layouts[self.row - 1]

    def trace(self) -> Trace:
        """Of the chosen row, cut down to whole rounds of micro-batches that can be drawn."""
        stages = self.chosen.stages
        rounds = min(4, MOST_BOXES // (2 * stages * stages * self.chosen.chunks))
        return self.chosen.shortened(max(1, rounds) * stages)

    def _timeline(self) -> Json:
        trace = self.trace()
        drawn, whole = trace.schedule.microbatches, self.chosen.microbatches
        part = f", with {drawn} of its {whole} micro-batches" if drawn < whole else ""
        title = f"Row {self.row}{part}; a time unit is a second"
        timeline = timeline_block("timeline", [trace], titles=[title], playable=False)
        timeline["panels"][0]["note"] = "simulated"  # a shortened step's bubble is not the layout's
        return timeline

    def charts(self) -> list[Chart]:
        return [self._step_chart(), self._memory_chart()]

    def _step_chart(self) -> Chart:
        seconds = [layout.step_seconds for layout in self.layouts]
        rows = range(1, len(seconds) + 1)
        bars = [
            Bar(row - 0.35, row + 0.35, height, int(row == self.row), f"Row {row}: {height:,.2f}")
            for row, height in zip(rows, seconds)
        ]
        across = numbered("row", rows, MOST_ROWS)
        return Chart("Step in seconds, estimated", across, from_zero(max(seconds)), bars)

    def _memory_chart(self) -> Chart:
        kinds = dict(zip(MEMORY_LABELS, self.chosen.memory))
        bars = [
            Bar(place - 0.35, place + 0.35, size, 1, f"{kind}: {size:.1f} GB")
            for place, (kind, size) in enumerate(kinds.items())
        ]
        across = Axis(-0.5, len(kinds) - 0.5, list(enumerate(kinds)), "kind")
        title = f"Row {self.row}: {self.chosen.memory_gb:.0f} GB on its fullest GPU, estimated"
        return Chart(title, across, from_zero(self.plan.cluster.memory_gb), bars)

    def _table(self) -> Json:
        batch = self.plan.batch
        caption = (
            f"Estimated, not measured, for GPUs of {self.plan.cluster.tflops:g} TFLOP/s: "
            f"{batch.sequences:,} sequences of {batch.length:,} tokens a step. "
            f"Row {self.row}'s memory is that of {self.chosen.framework}."
        )
        rows = {
            str(row): (str(row), [text(layout) for text in COLUMNS.values()])
            for row, layout in enumerate(self.layouts, start=1)
        }
        return table_block("figures", COLUMNS, rows, caption=caption, chosen=str(self.row))

    def _settings(self) -> Json:
        deepspeed = self.plan.deepspeed_settings(self.row - 1)
        keys = ",\n".join(f'"{key}": {json.dumps(value)}' for key, value in deepspeed["json"].items())
        code = "{\n" + textwrap.indent(keys, "  ") + "\n}\n" + deepspeed["code"]
        flags = "\n".join(self.plan.megatron_flags(self.row - 1))
        environment = self.plan.megatron_environment(self.row - 1)
        exports = [f"First run: export {name}={value}" for name, value in environment.items()]
        for_megatron = section(f"Row {self.row} for Megatron-LM", flags, exports)
        for_deepspeed = section(f"Row {self.row} for DeepSpeed", code, deepspeed["notes"])
        return text_block("settings", [for_megatron, for_deepspeed])


def layout_name(layout: Layout) -> str:
    """As launch scripts abbreviate the axes. One of size 1 is left out."""
    axes = {"TP": layout.tensor, "CP": layout.context, "PP": layout.stages, "DP": layout.data}
    extras = {
        f"EP {layout.experts}": layout.experts > 1,
        f"v={layout.chunks}": layout.chunks > 1,
        "overlapped": layout.schedule == "interleaved_overlap",
        "ZeRO-3": layout.zero == 3,
        f"{layout.recompute} recompute": layout.recompute,
    }
    sizes = " × ".join(f"{axis} {size}" for axis, size in axes.items() if size > 1) or "one GPU"
    return ", ".join([sizes, *(text for text, applies in extras.items() if applies)])
