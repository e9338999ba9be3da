"""Sliders for a server, over what its chunk size does to a long prompt and to the chats around it."""

from typing import Any, NamedTuple

from ....analysis.serving import Prices, Request, Served, fixed_chunks, simulate_serving
from ....arguments import require_count
from ..pages.base import App, Json, on_slider
from ..pages.blocks import controls_block, notes_block, slider, stepper, table_block
from ..pages.charts import Axis, Chart, Dot, Line, chart_block, from_zero
from .timeline import serving_timeline_block

PRICES = Prices(overhead=1, per_token=0.01, per_pair=2e-5)
CHAT_PROMPT = 16  # tokens
CHAT_REPLY = 12
SIZES = (16, 32, 64, 128, 256, 512, 1024, 2048, 4096)
RANGES = {"stages": (1, 8), "chunk": (16, 4096), "prompt": (128, 4096), "chats": (1, 16)}
TITLES = ("Time to first token (TTFT)", "Longest inter-token latency", "Tokens in 100 time units")
HEADINGS = (
    "the long prompt's time to first token (TTFT)",
    "the chats' longest inter-token latency (ITL)",
    "throughput (tokens out in 100 time units)",
)
CAPTION = (
    f"Simulated, with made-up costs: a pass through a stage takes {PRICES.overhead} time unit, "
    f"plus {PRICES.per_token} for each token, plus {PRICES.per_pair:.5f} for each pair of query and key. "
    f"A chat has a prompt of {CHAT_PROMPT} tokens and a reply of {CHAT_REPLY}."
)


class Figures(NamedTuple):
    first_token: float  # of the long prompt
    longest_gap: float
    throughput: float  # tokens of replies in 100 time units

    @classmethod
    def of(cls, served: Served) -> "Figures":
        return cls(served.first_tokens[-1], served.longest_gap, 100 * served.throughput)


class ServingApp(App):
    LEGEND = {1: "your chunk size, simulated", 0: "other chunk sizes"}

    def __init__(self, stages: int = 4, chunk: int = 128, prompt: int = 1024, chats: int = 4) -> None:
        given = {"stages": stages, "chunk": chunk, "prompt": prompt, "chats": chats}
        self._values = {name: require_count(name, value) for name, value in given.items()}
        for name, (low, high) in RANGES.items():
            if not low <= self._values[name] <= high:
                raise ValueError(f"explore_serving takes {name} from {low} to {high}; got {given[name]}.")
        if chunk > prompt:
            raise ValueError(f"A chunk is at most the whole prompt, {prompt} tokens; got {chunk}.")

    def values(self) -> dict[str, Any]:
        return dict(self._values)

    def set(self, name: str, value: Any) -> None:
        if name in RANGES:
            self._values[name] = int(on_slider(name, value, *RANGES[name]))
            self._values["chunk"] = min(self._values["chunk"], self._values["prompt"])
        else:
            super().set(name, value)

    def spec(self) -> Json:
        return {"app": "serving", "arguments": self.values()}

    def serve(self, chunk: int) -> Served:
        """The chats arrive one time unit apart, and the long prompt when they are under way."""
        stages, chats = self._values["stages"], self._values["chats"]
        requests = [Request(arrival, CHAT_PROMPT, CHAT_REPLY) for arrival in range(chats)]
        requests.append(Request(chats + 2 * stages, self._values["prompt"], reply=1))
        name = "The whole prompt" if chunk == self._values["prompt"] else f"Chunks of {chunk}"
        return simulate_serving(fixed_chunks(chunk), requests, stages, PRICES, name)

    def _charts(self, runs: dict[int, Served]) -> list[Chart]:
        sizes = list(runs)
        ticks = [(place, str(size)) for place, size in enumerate(sizes)]
        across = Axis(-0.5, len(sizes) - 0.5, ticks[::-2][::-1], "chunk")  # every other, to fit
        charts = []
        for title, heights in zip(TITLES, zip(*map(Figures.of, runs.values()))):
            dots = [
                Dot(place, height, int(size == self._values["chunk"]), f"Chunks of {size}: {height:.1f}")
                for place, (size, height) in enumerate(zip(sizes, heights))
            ]
            line = Line(list(enumerate(heights)), 0)
            charts.append(Chart(title, across, from_zero(1.1 * max(heights)), lines=[line], dots=dots))
        return charts

    def page(self) -> Json:
        values = self._values
        chunk, prompt = values["chunk"], values["prompt"]
        sizes = sorted({*(size for size in SIZES if size < prompt), chunk, prompt})
        runs = {size: self.serve(size) for size in sizes}
        compared = [runs[size] for size in sizes if size in (chunk, prompt)]
        controls = [
            slider("stages", "stages, S", values["stages"], *RANGES["stages"]),
            stepper("chunk", "chunk size", chunk, sizes),
            stepper("prompt", "long prompt", prompt, SIZES[SIZES.index(RANGES["prompt"][0]) :]),
            slider("chats", "chats", values["chats"], *RANGES["chats"]),
        ]
        blocks = [
            controls_block("controls", controls),
            notes_block("notes", [self.refusal]),
            chart_block("trade", self._charts(runs), self.LEGEND),
            serving_timeline_block("timeline", compared),
            _table(compared),
        ]
        label = "A simulated server: latency and throughput for each chunk size, above its timeline."
        return {"label": label, "blocks": blocks}


def _table(runs: list[Served]) -> Json:
    rows = {
        name: (heading, [f"{figure:.1f}" for figure in figures])
        for name, heading, figures in zip(Figures._fields, HEADINGS, zip(*map(Figures.of, runs)))
    }
    return table_block("figures", [served.trace.name for served in runs], rows, caption=CAPTION)
