"""Check that this machine can run the course, and say how to mend what cannot."""

import argparse

from ..apps.doctor import CHECKS, examine


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(args: argparse.Namespace) -> int:
    failures = 0
    for check in CHECKS:
        passed, finding = examine(check)
        print(f"{'ok' if passed else 'FAIL':5}{check.__name__:10}{finding}", flush=True)
        failures += not passed
    return 1 if failures else 0
