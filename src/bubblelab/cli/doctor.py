"""Check that this machine can run the course, and say how to mend what cannot."""

import argparse

from ..apps.doctor import CHECKS, examine


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(args: argparse.Namespace) -> int:
    status = 0
    for label, check in CHECKS.items():
        passed, finding = examine(check)
        print(f"{'ok' if passed else 'FAIL':5}{label:10}{finding}", flush=True)
        if not passed:
            status = 1
    return status
