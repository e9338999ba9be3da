"""Rank the layouts of a model on a cluster, or hold the planner against measured runs."""

import argparse
import json
import sys
import textwrap
from dataclasses import asdict, fields
from pathlib import Path

from ..analysis.planner import Plan, plan
from ..analysis.planner.cluster import GPUS, Cluster
from ..analysis.planner.comparison import compare, comparison_table
from ..analysis.planner.layout import Layout
from ..analysis.planner.presets import PRESETS
from ..analysis.planner.runs import Run, published_runs, read_runs
from ..arguments import require_positive
from ..schedules.exports import torchtitan_text
from .options import count

HARDWARE = {
    "memory_gb": "of one GPU",
    "node_size": "GPUs in a node",
    "node_link_gb_s": "between the GPUs of a node",
    "network_gb_s": "between nodes, for each GPU",
    "latency_us": "of one hop between nodes",
    "tflops": "a GPU's peak in 16 bits",
    "efficiency": "the share of that peak which the largest matrix products reach",
    "memory_gb_s": "a GPU's memory bandwidth",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", help=f"a config.json, or one of {', '.join(PRESETS)}")
    parser.add_argument("--gpus", type=count, metavar="N")
    parser.add_argument(
        "--batch", type=count, metavar="N", help="sequences a step (default: 4M tokens or so)"
    )
    parser.add_argument(
        "--sequence", type=count, metavar="N", help="tokens (default: the model's, up to 8192)"
    )
    parser.add_argument(
        "--microbatch", type=count, metavar="N", help="sequences in one (default: the quickest)"
    )
    parser.add_argument("--choose", type=count, default=1, metavar="N", help="the row to print settings for")
    parser.add_argument(
        "--tokens", type=float, metavar="N", help="print the days that so many take, as in 15e12"
    )
    parser.add_argument(
        "--runs",
        nargs="?",
        const="",
        metavar="FILE",
        help="in place of a model, estimate each run of this CSV file (default: the published ones)",
    )
    parser.add_argument("--json", action="store_true", help="print every layout, or every run, as JSON")
    hardware = parser.add_argument_group("the cluster; what is left out is that of --gpu")
    hardware.add_argument("--gpu", metavar="NAME", help=f"one of {', '.join(GPUS)} (default: a100)")
    for name, meaning in HARDWARE.items():
        kind = count if name == "node_size" else float
        hardware.add_argument(f"--{name.replace('_', '-')}", type=kind, metavar="N", help=meaning)


def run(args: argparse.Namespace) -> None:
    hardware = {name: getattr(args, name) for name in ["gpu", *HARDWARE] if getattr(args, name) is not None}
    if args.runs is not None:
        others = [args.model, args.gpus, args.batch, args.sequence, args.microbatch, args.tokens]
        if hardware or any(others):
            raise ValueError(
                "--runs takes each model, batch and cluster from its file; give only --json with it."
            )
        _print_runs(read_runs(Path(args.runs)) if args.runs else published_runs(), args.json)
        return
    if args.model is None or args.gpus is None:
        raise ValueError("Give --model and --gpus, or --runs.")
    require_positive("--tokens", args.tokens)
    found = plan(args.model, Cluster(args.gpus, **hardware), args.batch, args.sequence, args.microbatch)
    if found.layouts and len(found.layouts[: args.choose]) < args.choose:
        raise ValueError(f"--choose must be a row from 1 to {len(found.layouts)}; got {args.choose}.")
    if args.json:
        print(json.dumps(_as_json(found, args.tokens), indent=1))
        return
    print(found.table(max(10, args.choose)))
    if found.layouts:
        _print_row(found.layouts[args.choose - 1], args.choose, args.tokens)
        _print_settings(found, args.choose - 1)


def _print_runs(runs: list[Run], as_json: bool) -> None:
    if unread := sorted(frozenset().union(*(run.unread for run in runs))):
        print(f"These columns mean nothing here, and were not used: {', '.join(unread)}.", file=sys.stderr)
    print(json.dumps([compare(run) for run in runs], indent=1) if as_json else comparison_table(runs))


def _torchtitan(found: Plan, choice: int) -> tuple[dict[str, object] | None, str | None]:
    """A row's settings, or else why it has none."""
    try:
        return found.torchtitan_settings(choice), None
    except ValueError as refusal:
        return None, str(refusal)


def _as_json(found: Plan, tokens: float | None) -> dict[str, object]:
    return {
        "model": found.model.name,
        "parameters": found.parameters,
        "cluster": asdict(found.cluster),
        "batch": found.batch._asdict(),
        "notes": found.model.notes,
        "reason": found.reason or None,
        "layouts": [
            {
                **{field.name: getattr(layout, field.name) for field in fields(layout) if field.repr},
                "memory": layout.memory._asdict(),
                "days": None if tokens is None else layout.days(tokens),
                "megatron": found.megatron_flags(n),
                "megatron_environment": found.megatron_environment(n),
                "deepspeed": found.deepspeed_settings(n),
                **dict(zip(["torchtitan", "torchtitan_refusal"], _torchtitan(found, n))),
            }
            for n, layout in enumerate(found.layouts)
        ],
    }


def _print_row(layout: Layout, row: int, tokens: float | None) -> None:
    days = "" if tokens is None else f", so {tokens:g} tokens take {layout.days(tokens):,.1f} days"
    print(f"\nRow {row} trains on {layout.tokens_per_gpu_second:,.0f} tokens a GPU-second{days}.")
    memory = ", ".join(f"{kind} {size:.1f}" for kind, size in layout.memory._asdict().items())
    print(f"GB on its fullest GPU: {memory}.")
    traffic = ", ".join(f"{axis} {size:,.1f}" for axis, size in layout.traffic.items() if size)
    print(f"GB that a GPU sends in a step: {traffic or 'none'}.")


def _print_settings(found: Plan, choice: int) -> None:
    print(f"\nRow {choice + 1} for Megatron-LM:")
    for name, value in found.megatron_environment(choice).items():
        print(f"  export {name}={value}")
    print("  " + " \\\n  ".join(found.megatron_flags(choice)))
    settings = found.deepspeed_settings(choice)
    print(f"\nFor DeepSpeed, in its JSON config:\n  {json.dumps(settings['json'])}")
    print("and in code, because its JSON sets neither the stages nor the tensor size:")
    print(textwrap.indent(settings["code"], "  "))
    for note in settings["notes"]:
        print(note)
    titan, refusal = _torchtitan(found, choice)
    print(f"\nFor torchtitan, {torchtitan_text(titan)}" if titan else f"\n{refusal}")
