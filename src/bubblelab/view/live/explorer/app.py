"""The explorer: sliders over one schedule or two, and a button that runs them on real processes."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from ....analysis.costs import Costs
from ....analysis.trace import Trace
from ....schedules.catalog import CATALOG
from ....schedules.schedule import Schedule
from ..pages.base import App, Json, on_slider
from ..pages.blocks import button, choice, controls_block, notes_block, slider
from ..pages.charts import chart_block
from ..pages.timeline import timeline_block
from .figures import CHARTS, figures_table
from .setting import RANGES, Outcome, Setting, seconds_per_unit
from .sources import Source, name_of

PANELS = ("timeline", *CHARTS, "scrubber")
UNITS = "In time units: one unit is a forward through all that one rank holds."
NEEDS_THE_COURSE = "Real processes need the installed course: run bl.explore() there, in JupyterLab."

Run = Callable[[Schedule, Costs], Trace]


class ExplorerApp(App):
    """`run(schedule, pace)` takes one paced step on real processes, with `pace` in seconds."""

    def __init__(
        self,
        schedule: Source = "1f1b",
        compare: Source | None = None,
        stages: int = 4,
        microbatches: int = 8,
        chunks: int = 1,
        backward: float = 2.0,
        link: float = 0.0,
        show: str | Iterable[str] = PANELS,
        run: Run | None = None,
    ) -> None:
        setting = Setting(schedule, compare, stages, microbatches, chunks, backward, link)
        self._panels = _panels(show)
        self._run = run
        self._running = False
        self._last_run: tuple[Setting, list[Outcome]] | None = None
        # What the dropdowns offer, by the value that the page knows it by.
        own = [source for source in setting.sources if not isinstance(source, str)]
        self._sources: dict[str, Source] = {f"yours-{place}": source for place, source in enumerate(own)}
        self._sources |= {name: name for name in CATALOG}
        self._move_to(setting)

    def values(self) -> dict[str, Any]:
        return vars(self.setting) | {"compare": self.setting.compare or ""}

    def set(self, name: str, value: Any) -> None:
        if name == "run":
            self._measure()
            return
        if name in RANGES:
            _, low, high, step = RANGES[name]
            value = on_slider(name, value, low, high)
            value = int(value) if step == 1 else value
        elif name in ("schedule", "compare"):
            value = self._sources.get(value, value) if isinstance(value, str) else value
        else:
            raise ValueError(f"The explorer has no control called {name!r}.")
        self._move_to(replace(self.setting, **{name: value}))

    def _move_to(self, setting: Setting) -> None:
        self.setting = setting = replace(setting, compare=setting.compare or None)
        for source in setting.sources:
            if source not in self._sources.values():
                self._sources[f"yours-{len(self._sources)}"] = source
        self.outcomes, self._notes = setting.simulate()
        if self._last_run is None:
            return
        measured_at, measured = self._last_run
        if measured_at == setting:
            self.outcomes = measured
        else:
            results = " and ".join(f"{o.title} at {o.measured.bubble:.1%}" for o in measured if o.measured)
            back = ", ".join(_differences(measured_at, setting))
            self._notes.append(
                f"The real run, which measured the bubble of {results}, was at another setting. "
                f"To see it again, go back to {back}."
            )

    def _measure(self) -> None:
        if self._run is None:
            raise ValueError(NEEDS_THE_COURSE)
        self._last_run = None
        self._move_to(self.setting)
        if not self.outcomes:
            return
        unit = seconds_per_unit(self.outcomes)
        notes = self._notes
        self._running = True
        try:
            for place, outcome in enumerate(self.outcomes):
                self._notes = [
                    *notes,
                    f"Running {outcome.title} for about {outcome.simulated.makespan * unit:.1f} s, "
                    "once its processes have started. The controls answer when it has finished.",
                ]
                if self.redraw:
                    self.redraw()
                trace = self._run(outcome.simulated.schedule, self.setting.costs(outcome.chunks, unit))
                self.outcomes[place] = replace(outcome, measured=trace, unit=unit)
                self._last_run = (self.setting, self.outcomes)
        except (ValueError, RuntimeError, OSError) as error:
            notes.append(str(error))
        except KeyboardInterrupt:
            notes.append("The run was interrupted.")
        finally:
            self._running = False
            self._notes = notes

    def spec(self) -> Json | None:
        """A function cannot be written as JSON, so only named schedules have one."""
        if not all(isinstance(source, str) for source in self.setting.sources):
            return None
        numbers = {name: float(getattr(self.setting, name)) for name in RANGES}
        counts = {name: int(value) for name, value in numbers.items() if RANGES[name].step == 1}
        return {
            "app": "explorer",
            "arguments": vars(self.setting) | numbers | counts | {"show": self._panels},
        }

    def page(self) -> Json:
        notes = [self.refusal, *self._notes]
        blocks = [controls_block("controls", self._controls()), notes_block("notes", notes)]
        if self.outcomes:
            # The charts are short, so they come first: on a small screen they stay in view with the sliders.
            blocks += [*self._charts(), *self._timeline(), figures_table(self.outcomes, self._panels)]
        shown = " and ".join(outcome.title for outcome in self.outcomes) or "no schedule"
        return {"label": f"The explorer, showing {shown}.", "blocks": blocks}

    def _charts(self) -> list[Json]:
        charts = [draw(self.outcomes) for name, draw in CHARTS.items() if name in self._panels]
        legend = {tone: outcome.title for tone, outcome in enumerate(self.outcomes)}
        return [chart_block("charts", charts, legend if len(legend) > 1 else {})] if charts else []

    def _timeline(self) -> list[Json]:
        """A measurement is always shown, below the simulation that it tests."""
        playable = "scrubber" in self._panels
        shown = []
        for outcome in self.outcomes:
            schedule = outcome.simulated.schedule
            title = f"{outcome.title}, S={schedule.stages}, M={schedule.microbatches}"
            if playable or "timeline" in self._panels or outcome.measured:
                shown.append((outcome.simulated, title, 1.0))
            if outcome.measured:
                shown.append((outcome.measured, title, outcome.unit))
        if not shown:
            return []
        traces, titles, units = zip(*shown)
        return [timeline_block("timeline", traces, titles=titles, units=units, playable=playable)]

    def _controls(self) -> list[Json]:
        options = [(key, name_of(source)) for key, source in self._sources.items()]
        controls = [
            choice("schedule", "schedule", self._key(self.setting.schedule), options),
            choice("compare", "compare with", self._key(self.setting.compare), [("", "nothing"), *options]),
        ]
        for name in self.setting.sliders:
            label, low, high, step = RANGES[name]
            hint = UNITS if name in ("backward", "link") else ""
            controls.append(slider(name, label, float(getattr(self.setting, name)), low, high, step, hint))
        return [*controls, button("run", "Run on real processes", self._running or not self.outcomes)]

    def _key(self, source: Source | None) -> str:
        return next((key for key, each in self._sources.items() if each == source), "")


def _differences(wanted: Setting, current: Setting) -> list[str]:
    """The controls that would have to move, each with the value that it would need."""
    moves = []
    if wanted.schedule != current.schedule:
        moves.append(name_of(wanted.schedule))
    if wanted.compare != current.compare:
        moves.append(f"compare with {name_of(wanted.compare) if wanted.compare else 'nothing'}")
    for name, limits in RANGES.items():
        if getattr(wanted, name) != getattr(current, name):
            moves.append(f"{limits.label.rpartition(', ')[2]} = {float(getattr(wanted, name)):g}")
    return moves


def _panels(show: str | Iterable[str]) -> list[str]:
    names = list(show) if isinstance(show, Iterable) and not isinstance(show, str) else [show]
    if not names or any(name not in PANELS for name in names):
        raise ValueError(f"show takes one or more of {', '.join(PANELS)}; got {show!r:.60}.")
    return [name for name in PANELS if name in names]
