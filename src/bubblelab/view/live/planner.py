"""The planner as a widget: a model and a cluster in, ranked layouts and their settings out."""

import json
import textwrap
from collections.abc import Callable, Mapping, Sequence
from html import escape
from typing import Any

import ipywidgets as widgets
import numpy as np
from PIL import Image

from ...analysis.planner.cluster import Cluster
from ...analysis.planner.estimate import Layout
from ...analysis.planner.model import PRESETS, Model
from ...analysis.planner.ranking import USABLE, Plan, as_model, plan
from ..figure import INK, MUTED, PINK, RULE, WIDTH, figure
from ..plots.marks import add_boxes
from ..plots.panel import place
from .dashboard import Dashboard, labelled, named

MOST_GPUS, MOST_ROWS = 16_384, 8
MARGIN, TITLE, ROW, PANEL = 0.15, 0.6, 0.24, 3.1  # inches

# For each field of Cluster: its label, and the values that its slider stops at.
SLIDERS: dict[str, tuple[str, Sequence[float]]] = {
    "gpus": ("GPUs", [2**power for power in range(MOST_GPUS.bit_length())]),
    "memory_gb": ("GB a GPU", [8, 16, 24, 32, 40, 48, 80, 96, 141, 192]),
    "node_size": ("GPUs a node", [1, 2, 4, 8, 16, 32, 64]),
    "node_link_gb_s": ("node link, GB/s", [16, 32, 64, 150, 300, 450, 900]),
    "network_gb_s": ("network, GB/s", [0.1, 0.25, 0.5, 1, 2.5, 5, 12.5, 25, 50, 100, 300]),
}

# For each CSS class: the column's heading, and its text.
COLUMNS: dict[str, tuple[str, Callable[[Layout], str]]] = {
    "layout": ("layout", lambda each: _name(each)),
    "microbatches": ("M", lambda each: str(each.microbatches)),
    "memory": ("GB on a GPU", lambda each: f"{each.memory_gb:.1f}"),
    "bubble": ("bubble", lambda each: f"{each.bubble:.1%}"),
    "traffic": (
        "GB sent: tensor / pipeline / data",
        lambda each: f"{each.tensor_gb:.0f} / {each.pipeline_gb:.1f} / {each.data_gb:.1f}",
    ),
    "step": ("step, s", lambda each: f"{each.step_seconds:.2f}"),
}

STYLE = """<style>
.bl-planner caption { text-align: left; }
.bl-planner .bl-chosen { background: #CC79A744; }
.bl-planner .bl-settings .widget-html-content { display: flex; flex-wrap: wrap; gap: 8px 32px; }
.bl-planner .bl-settings section { flex: 1 1 360px; margin-top: 8px; }
.bl-planner .bl-settings pre { margin: 2px 0; font-size: 12px; line-height: 1.4; white-space: pre-wrap;
  word-break: normal; }
.bl-planner .bl-settings p { margin: 2px 0; }
</style>"""


def explore_plan(model: str | Mapping[str, Any] = "llama3-70b", gpus: int = 64) -> "PlanExplorer":
    """Controls for a model and a cluster, over the layouts that `bl.plan` ranks for them.

    `model` is a preset's name or the contents of a config.json. Every figure is an estimate.
    """
    cluster = Cluster(gpus)
    if gpus > MOST_GPUS:
        raise ValueError(f"explore_plan takes up to {MOST_GPUS:,} GPUs; got {gpus:,}. bl.plan takes more.")
    return PlanExplorer(as_model(model), cluster)


class PlanExplorer(Dashboard):
    plan: Plan  # for the controls as they stand

    def __init__(self, model: Model, cluster: Cluster) -> None:
        super().__init__("planner", STYLE)
        models = [(each.name, each) for each in dict.fromkeys([*PRESETS.values(), model])]
        self.controls = {"model": labelled("model", widgets.Dropdown(options=models, value=model), "model")}
        for name, (label, stops) in SLIDERS.items():
            start = getattr(cluster, name)
            options = [(f"{stop:,g}", stop) for stop in sorted({*stops, start})]
            self.controls[name] = labelled(name, widgets.SelectionSlider(options=options, value=start), label)
        self.choice = labelled("choice", widgets.BoundedIntText(1, min=1), "settings for row")
        self.settings = named("settings", widgets.HTML())
        self._arrange([*self.controls.values(), self.choice], self.settings)

        for control in self.controls.values():
            control.observe(self._replan, "value")
        self.choice.observe(self._show, "value")
        self._replan()

    def _replan(self, _: object = None) -> None:
        values = {name: control.value for name, control in self.controls.items()}
        self.plan = plan(values.pop("model"), Cluster(**values))
        # After a new ranking the old row number would point at another layout.
        self.choice.unobserve(self._show, "value")
        self.choice.value, self.choice.max = 1, max(1, len(self.plan.layouts[:MOST_ROWS]))
        self.choice.observe(self._show, "value")
        self._show()

    def _show(self, _: object = None) -> None:
        found, chosen = self.plan, self.choice.value - 1
        self._say(filter(None, [*found.model.notes, found.reason]))
        self.choice.disabled = not found.layouts
        self._paint(_picture(found, chosen) if found.layouts else None, _alt(found))
        self.figures.value = _table(found, chosen) if found.layouts else ""
        self.settings.value = _settings(found, chosen) if found.layouts else ""

    def __repr__(self) -> str:
        return "<PlanExplorer: run this cell in JupyterLab to change the model and the cluster>"


def _name(layout: Layout) -> str:
    extras = {
        f"v={layout.chunks}": layout.chunks > 1,
        "ZeRO-3": layout.zero == 3,
        "recompute": layout.recompute,
    }
    sizes = f"{layout.tensor} × {layout.stages} × {layout.data}"
    return ", ".join([sizes, *(text for text, applies in extras.items() if applies)])


def _job(found: Plan) -> str:
    return f"{found.model.name} on {found.cluster.gpus:,} GPUs of {found.cluster.memory_gb:g} GB"


def _alt(found: Plan) -> str:
    best = "".join(f"{_name(each)}, at {each.step_seconds:.2f} s" for each in found.layouts[:1])
    return f"Estimated step time and memory of layouts for {_job(found)}. The quickest is {best}."


def _picture(found: Plan, chosen: int) -> Image.Image:
    """For each layout, its name and two bars. The chosen one is picked out."""
    layouts, usable = found.layouts[:MOST_ROWS], USABLE * found.cluster.memory_gb
    rows, height = np.arange(len(layouts)), ROW * len(layouts)
    fig = figure(_alt(found), WIDTH, TITLE + height + 0.08)
    fig.set_layout_engine("none")
    fig.text(MARGIN / WIDTH, 1 - 0.22 / fig.get_figheight(), _job(found), size=10, color=INK)

    def column(number: int, title: str, texts: list[str], bars: Any = 0, longest: float = 1) -> None:
        ax = fig.add_axes((0, 0, 1, 1), xlim=(0, 1.4 * longest), ylim=(len(rows) - 0.5, -0.5))
        place(ax, MARGIN + number * PANEL, TITLE, PANEL, height)
        ax.set_axis_off()
        ax.text(0, -0.75, title, size=9, color=MUTED)
        add_boxes(ax, 0, bars, rows, 0.7, facecolors=np.where(rows == chosen, PINK, RULE), linewidths=0)
        for row, end, text in zip(rows, np.broadcast_to(bars, len(rows)), texts):
            ax.text(end, row, text, size=9, color=INK, va="center")

    seconds, memory = np.array([(each.step_seconds, each.memory_gb) for each in layouts]).T
    column(0, "tensor × pipeline × data", [f"{row + 1}.  {_name(layouts[row])}" for row in rows])
    column(1, "Step, estimated", [f" {each:,.2f} s" for each in seconds], seconds, seconds.max())
    column(
        2, f"Memory, estimated, of {usable:g} GB usable", [f" {gb:.1f} GB" for gb in memory], memory, usable
    )
    return fig.pixels()


def _table(found: Plan, chosen: int) -> str:
    layouts, batch = found.layouts[:MOST_ROWS], found.batch
    caption = (
        f"Estimated, not measured, for GPUs of {found.cluster.tflops:g} TFLOP/s: "
        f"{batch.sequences:,} sequences of {batch.length:,} tokens a step. "
        f"The best {len(layouts)} of {len(found.layouts)} layouts."
    )
    head = "".join(f'<th scope="col">{heading}</th>' for heading, _ in COLUMNS.values())
    body = ""
    for row, layout in enumerate(layouts):
        cells = "".join(
            f'<td class="bl-value-{key}">{text(layout)}</td>' for key, (_, text) in COLUMNS.items()
        )
        body += f'<tr class="{"bl-chosen" * (row == chosen)}"><th scope="row">{row + 1}</th>{cells}</tr>'
    return f"<table><caption>{caption}</caption><thead><tr><td></td>{head}</tr></thead>{body}</table>"


def _settings(found: Plan, chosen: int) -> str:
    deepspeed = found.deepspeed_settings(chosen)
    keys = ",\n".join(f'"{key}": {json.dumps(value)}' for key, value in deepspeed["json"].items())
    code = "{\n" + textwrap.indent(keys, "  ") + "\n}"
    if module := deepspeed["PipelineModule"]:
        arguments = "".join(f"  {key}={value!r},\n" for key, value in module.items())
        code += f"\nPipelineModule(\n  layers,\n{arguments})"
    texts = {
        "Megatron-LM": ("\n".join(found.megatron_flags(chosen)), []),
        "DeepSpeed": (code, deepspeed["notes"]),
    }
    return "".join(
        f'<section class="bl-{tool.lower()}"><b>Row {chosen + 1} for {tool}</b><pre>{escape(text)}</pre>'
        + "".join(f"<p>{escape(note)}</p>" for note in notes)
        + "</section>"
        for tool, (text, notes) in texts.items()
    )
