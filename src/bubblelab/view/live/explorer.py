"""The explorer's controls, and what happens when one moves."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import ipywidgets as widgets

from ...analysis.costs import Costs
from ...analysis.trace import Trace
from ...schedules.catalog import CATALOG
from ...schedules.schedule import Schedule
from . import readout
from .dashboard import WHOLE, Dashboard, labelled, named
from .picture import CHARTS, Picture
from .setting import RANGES, Outcome, Setting, seconds_per_unit

PANELS = ("timeline", *CHARTS, "scrubber")
Run = Callable[[Schedule, Costs], Trace]


class Explorer(Dashboard):
    """`run(schedule, pace)` takes one paced step on real processes, with `pace` in seconds."""

    def __init__(self, setting: Setting, show: str | Iterable[str], run: Run) -> None:
        super().__init__("explorer", readout.STYLE)
        self._panels, self._run = _panels(show), run
        self._picture = Picture(self._panels)
        self._outcomes: list[Outcome] = []
        self.controls = _controls(setting)
        self.time = widgets.FloatSlider(40, min=0, max=100, step=0.25, readout_format=".0f")
        labelled("time", self.time, "time, % of step", WHOLE)
        self.button = named("run", widgets.Button(description="Run on real processes", icon="play"))
        self.button.layout = {"width": "200px", "margin": "2px 0 2px 10px"}
        self.where = named("where", widgets.HTML(layout={"width": WHOLE}))
        scrubber = [self.time, self.where] if "scrubber" in self._panels else []
        self._arrange([*self.controls.values(), self.button, *scrubber])

        for control in self.controls.values():
            control.observe(self._simulate, "value")
        self.time.observe(self._scrub, "value")
        self.button.on_click(self._measure)
        self._simulate()

    @property
    def setting(self) -> Setting:
        return Setting(**{name: control.value for name, control in self.controls.items()})

    def _simulate(self, _: object = None) -> None:
        self._show(*self.setting.simulate())

    def _measure(self, _: object) -> None:
        setting = self.setting
        outcomes, notes = setting.simulate()
        self.button.disabled = True
        try:
            unit = seconds_per_unit(outcomes)
            for number, outcome in enumerate(outcomes):
                seconds = outcome.simulated.makespan * unit
                running = (
                    f"Running {outcome.title} for about {seconds:.1f} s, once its processes have started."
                )
                self._say([running])
                trace = self._run(outcome.simulated.schedule, setting.costs(outcome.chunks, unit))
                outcomes[number] = replace(outcome, measured=trace, unit=unit)
        except (ValueError, RuntimeError, OSError) as error:
            notes.append(str(error))
        except KeyboardInterrupt:
            notes.append("The run was interrupted.")
        finally:
            self._show(outcomes, notes)

    def _show(self, outcomes: list[Outcome], notes: list[str]) -> None:
        self._outcomes = outcomes
        if outcomes:
            self._picture.draw(outcomes)
        self._scrub()
        self.button.disabled = not outcomes
        self._say(notes)
        self.figures.value = readout.figures(outcomes, self._panels)

    def _scrub(self, _: object = None) -> None:
        time = self._moment()
        self._paint(self._picture.image(time) if self._outcomes else None, self._alt())
        self.where.value = "" if time is None else readout.whereabouts(self._outcomes, time)

    def _moment(self) -> float | None:
        if "scrubber" not in self._panels or not self._outcomes:
            return None
        return max(outcome.simulated.makespan for outcome in self._outcomes) * (self.time.value / 100)

    def _alt(self) -> str:
        traces = [trace for o in self._outcomes for trace in (o.simulated, o.measured) if trace]
        return " ".join(f"{trace.label}; the bubble is {trace.bubble:.1%}." for trace in traces)

    def __repr__(self) -> str:
        return "<Explorer: run this cell in JupyterLab to move its sliders>"


def _panels(show: str | Iterable[str]) -> set[str]:
    names = list(show) if isinstance(show, Iterable) and not isinstance(show, str) else [show]
    if not names or any(name not in PANELS for name in names):
        raise ValueError(f"show takes one or more of {', '.join(PANELS)}; got {show!r:.60}.")
    # The scrubber's line needs a timeline to move along.
    return {*map(str, names), *(["timeline"] if "scrubber" in names else [])}


def _controls(setting: Setting) -> dict[str, Any]:
    titles = [(entry.title, name) for name, entry in CATALOG.items()]
    controls = {
        "schedule": widgets.Dropdown(options=titles, value=setting.schedule),
        "compare": widgets.Dropdown(options=[("nothing", ""), *titles], value=setting.compare or ""),
    }
    labels = {"schedule": "schedule", "compare": "compare with"}
    for name, (label, low, high, step) in RANGES.items():
        labels[name] = label
        slider = widgets.IntSlider if step == 1 else widgets.FloatSlider
        controls[name] = slider(getattr(setting, name), min=low, max=high, step=step)
    for name, control in controls.items():
        labelled(name, control, labels[name])
    for name in ("backward", "link"):
        controls[name].tooltip = "In time units: one unit is a forward through all that one rank holds."
    return controls
