"""Options that several subcommands share."""

import argparse
import math
import secrets
from pathlib import Path

from ..course.labs import PROJECT, LabId
from ..files import read_text, require_writable
from ..schedules.catalog import CATALOG, schedule
from ..schedules.schedule import Schedule
from ..schedules.validation import validate

MAX_CSV_BYTES = 64 * 2**20  # the most actions that a schedule may have fit in this, even as UTF-16


def count(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number, at least 1; got {text!r}")
    return int(text)


def lab_id(text: str) -> LabId:
    if text.strip().lower() == PROJECT:
        return PROJECT
    try:
        return int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be a lab's number, or 'project'; got {text!r}") from None


def add_text_and_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--text", type=Path, metavar="FILE", help="your own text (default: Python's reference)"
    )
    parser.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto")


def require_picture(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"A picture's name must end in .png, .svg or .pdf; got {path}.")
    require_writable(path)


def positive(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a number above 0; got {text!r}")


def add_grading_rules(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--hidden-seed",
        type=int,
        default=secrets.randbelow(10**9),
        metavar="N",
        help="picks the hidden cases; keep it from students (default: a new random one)",
    )
    parser.add_argument(
        "--timeout",
        type=positive,
        default=20,
        metavar="SECONDS",
        help="for each statement of a notebook and each case of a check (default: %(default)s)",
    )
    parser.add_argument(
        "--exercises",
        type=Path,
        nargs="*",
        action="extend",
        metavar="FILE",
        help="your own exercises, one in each Python file; give the same to release and grade",
    )
    parser.add_argument(
        "--seed-per-student",
        action="store_true",
        help="each student types an ID in the lab, and gets numbers of their own",
    )
    parser.add_argument(
        "--part-marks",
        action="store_true",
        help="give points by the share of cases passed (default: all or none)",
    )


def add_sizes(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--stages", "-S", type=count, metavar="S", help="ranks (default: 4)")
    parser.add_argument("--microbatches", "-M", type=count, metavar="M", help="default: 8")
    parser.add_argument("--chunks", "-v", type=count, metavar="V", help="pieces on each rank (default: 1)")


def chosen_schedule(args: argparse.Namespace, stages: int = 4) -> Schedule:
    """`args.schedule` is a name, or a CSV file, which has its own sizes."""
    path = Path(args.schedule)
    if args.schedule.lower() in CATALOG or not (path.exists() or path.suffix or path.parent != Path()):
        return schedule(
            args.schedule.lower(), args.stages or stages, args.microbatches or 8, args.chunks or 1
        )
    loaded = Schedule.from_csv(read_text(path, MAX_CSV_BYTES), path.name)
    validate(loaded)
    for size in ("stages", "microbatches", "chunks"):
        if getattr(args, size) not in (None, getattr(loaded, size)):
            raise ValueError(f"{path} has {size} = {getattr(loaded, size)}; leave out --{size}.")
    return loaded


def add_reports(parser: argparse.ArgumentParser, picture: str) -> None:
    parser.add_argument("--plot", type=Path, metavar="FILE", help=f"save {picture} as .png, .svg or .pdf")
    parser.add_argument("--trace", type=Path, metavar="FILE", help="save a step as .json, for Perfetto")


def require_reports(args: argparse.Namespace) -> None:
    if args.plot:
        require_picture(args.plot)
    if args.trace:
        if args.trace.suffix.lower() != ".json":
            raise ValueError(f"A trace's name must end in .json; got {args.trace}.")
        require_writable(args.trace)
