"""Train a GPT on a text. Run it again to resume, under the same split or another.

Under torchrun, S is the number of processes, divided by --replicas.
"""

import argparse
from contextlib import nullcontext
from pathlib import Path

from ..files import read_text, require_writable
from ..runtime.processes.windows import refuse_windows
from ..schedules.validation import require_backwards
from .options import (
    add_reports,
    add_sizes,
    add_text_and_device,
    chosen_schedule,
    count,
    positive,
    require_reports,
)

RECIPE = {"blocks": count, "width": count, "length": count, "batch": count, "lr": positive, "seed": int}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_text_and_device(parser)
    parser.add_argument("--steps", type=count, default=200, help="in all (default: %(default)s)")
    default = Path("bubblelab-checkpoint.pt")
    parser.add_argument(
        "--checkpoint", type=Path, default=default, metavar="FILE", help="default: %(default)s"
    )
    parser.add_argument(
        "--every", type=count, default=20, metavar="N", help="steps between saves (default: 20)"
    )
    parser.add_argument("--schedule", default="1f1b", help="a name or a CSV file (default: %(default)s)")
    add_sizes(parser)
    parser.add_argument(
        "--replicas", type=count, default=1, metavar="D", help="pipelines that share each batch (default: 1)"
    )
    add_reports(parser, "the loss curve")
    recipe = parser.add_argument_group("the recipe, which a resumed run takes from its checkpoint")
    for name, kind in RECIPE.items():
        recipe.add_argument(f"--{name}", type=kind)  # type: ignore[arg-type]
    recipe.add_argument("--bf16", action="store_true", default=None, help="autocast to bfloat16")


def run(args: argparse.Namespace) -> None:
    refuse_windows()
    require_reports(args)
    require_writable(args.checkpoint)
    text = read_text(args.text) if args.text else None
    from ..apps import checkpoint, training
    from ..runtime.client.interrupts import Terminated
    from ..runtime.processes import torchrun

    processes = torchrun.world_size()
    if processes and processes % args.replicas:
        raise ValueError(f"{processes} processes cannot be shared evenly among {args.replicas} replicas.")
    schedule = chosen_schedule(args, stages=processes // args.replicas if processes else 4)
    require_backwards(schedule)
    choices = {name: getattr(args, name) for name in (*RECIPE, "bf16") if getattr(args, name) is not None}
    goes_on = f"The same command goes on from {args.checkpoint}."
    with checkpoint.reserved(args.checkpoint) if torchrun.is_lead() else nullcontext():
        saved = training.open_run(args.checkpoint, text, choices, args.device)
        if saved.losses and torchrun.is_lead():
            print(f"Resuming {args.checkpoint} after step {len(saved.losses)}.", flush=True)
        try:
            losses, trace = training.train(
                saved, args.checkpoint, text, schedule, args.steps, args.every, args.device, args.replicas
            )
        except Terminated as error:
            raise RuntimeError(f"{error} {goes_on}") from None
        except KeyboardInterrupt:
            if torchrun.is_lead() and args.checkpoint.exists():
                print(goes_on, flush=True)
            raise
    if not torchrun.is_lead():
        return
    print(f"After {len(losses)} steps the loss has gone from {losses[0]:.4f} to {losses[-1]:.4f}.")
    if trace:
        print(f"Trained on {trace.device}, and saved to {args.checkpoint}.")
        if args.trace:
            trace.save(args.trace)
    else:
        print("There was no step left to take or to trace; raise --steps to go on.")
    if args.plot:
        from ..view.plots.charts import plot_loss

        plot_loss(losses).savefig(args.plot)
