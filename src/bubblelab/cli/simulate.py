"""Simulate a schedule, given by name or as a CSV file, and print its figures.

Costs are those of one action on one virtual stage.
"""

import argparse
from pathlib import Path

from ..analysis.costs import Costs
from ..analysis.simulation import simulate
from ..schedules.catalog import CATALOG
from ..schedules.exports import torchtitan_order, torchtitan_text
from ..schedules.schedule import Schedule
from ..schedules.validation import validate_training
from ..tables import table
from .options import add_reports, add_sizes, chosen_schedule, require_reports


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("schedule", metavar="SCHEDULE", help=f"a CSV file, or one of {', '.join(CATALOG)}")
    add_sizes(parser)
    parser.add_argument("--forward", type=float, default=1, metavar="T", help="default: 1")
    parser.add_argument("--backward", type=float, metavar="T", help="default: twice the forward")
    parser.add_argument("--weight", type=float, metavar="T", help="the time of a W (default: half a B)")
    parser.add_argument("--comm", type=float, default=0, metavar="T", help="a link's latency (default: 0)")
    parser.add_argument(
        "--overlapped",
        type=float,
        metavar="T",
        help="the time of a pair, in a schedule that has pairs (default: its two actions run in turn)",
    )
    parser.add_argument("--csv", type=Path, metavar="FILE", help="save the order, for torchtitan")
    add_reports(parser, "the timeline")


def run(args: argparse.Namespace) -> None:
    require_reports(args)
    if args.csv and args.csv.resolve() == Path(args.schedule).resolve():
        raise ValueError(f"--csv would overwrite the schedule's own file, {args.csv}; give another name.")
    costs = Costs(args.forward, args.backward, args.weight, args.comm, overlapped=args.overlapped)
    schedule = chosen_schedule(args)
    trace = simulate(schedule, costs)
    figures = [
        ["makespan", f"{trace.makespan:g}"],
        ["bubble", f"{trace.bubble:.2%}"],
        ["span bubble", f"{trace.span_bubble:.2%}"],
        ["activations held", " ".join(f"{held:g}" for held in trace.peak_activations)],
        ["transfers", str(len(trace.transfers))],
    ]
    print(trace.label, table(figures, left=(0, 1)), sep="\n")
    if args.csv:
        _export(schedule, args.csv)
    if args.trace:
        trace.save(args.trace)
    if args.plot:
        from ..view.plots.timeline import plot

        plot(trace).savefig(args.plot)


def _export(schedule: Schedule, path: Path) -> None:
    validate_training(schedule)
    settings = torchtitan_order(schedule, path)
    print(f"\nFor torchtitan, with {schedule.virtual_stages} lists in module_fqns_per_model_part,")
    print(torchtitan_text(settings))
