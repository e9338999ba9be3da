"""Grade many submissions, several at once. No submission can stop the rest."""

import multiprocessing
import os
import signal
import threading
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import suppress
from typing import TypeVar

from tqdm import tqdm

from ..notebook import Notebook
from .grade import Grade, Rules, grade, lab_of, nothing

Value = TypeVar("Value")


def usual(values: Iterable[Value | None]) -> Value | None:
    """The commonest value that is not None."""
    return next((value for value, _ in Counter(values).most_common() if value is not None), None)


def grade_all(submissions: list[Notebook], rules: Rules, jobs: int) -> list[Grade]:
    labs = [lab_of(each) if rules.lab is None else rules.lab for each in submissions]
    # A file that cannot be read still gets its row, out of the points of the lab that the others did.
    labs = [lab if each.cells or lab is not None else usual(labs) for each, lab in zip(submissions, labs)]
    grades: dict[int, Grade] = {}

    def grade_in_pool(indices: list[int], processes: int) -> None:
        pool = ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"), _follow_parent)
        try:
            futures = {pool.submit(grade, submissions[n], labs[n], rules): n for n in indices}
            for future in as_completed(futures):
                with suppress(Exception):
                    grades[futures[future]] = future.result()
                    bar.update()
        finally:
            pool.shutdown(wait=len(grades) == len(submissions), cancel_futures=True)

    with tqdm(total=len(submissions), unit="submission") as bar:
        while left := [index for index in range(len(submissions)) if index not in grades]:
            grade_in_pool(left, min(jobs, len(left)))
            # If a grading process died, those under way are the first that are left. Try them alone.
            for index in [index for index in left if index not in grades][:jobs]:
                grade_in_pool([index], 1)
                if index not in grades:
                    grades[index] = nothing(
                        submissions[index], labs[index], "It ended the process that was grading it."
                    )
                    bar.update()
    return [grades[index] for index in range(len(submissions))]


def _follow_parent() -> None:
    """End at an interrupt, and when the parent does; this process's own workers then end too."""

    def wait() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=wait, daemon=True).start()
