"""End a pipeline's workers, but only when what they have trained is safe."""

import sys
import weakref
from contextlib import AbstractContextManager, nullcontext

import torch.distributed as dist

from .agreement import require_same_call
from .interrupts import interrupts
from .workers import Workers

THE_END = "the end of the pipeline"
STAYING = " The workers stay, since they have the only copy: take state_dict(), and close() again."


def end_well(workers: Workers, last_call: AbstractContextManager[None], others_come: bool) -> None:
    """`last_call` sends the caller's latest changes. Under torchrun, that needs the other processes."""
    if sys.is_finalizing():  # a generator's block ends only now, when the workers have gone
        return
    with interrupts.noted():
        try:
            if workers.updates and not workers.is_closed and not _keep(workers, last_call, others_come):
                return
        except BaseException as error:  # an interrupt, or another process has failed or gone on
            workers.close(error)
            raise
        workers.close()


def end_with_the_script(reference: weakref.ref[Workers]) -> None:
    """An error that ends the script leaves the last update on disk. At a prompt, an error ends nothing.

    So does a script that has only read its own model, and may think that it has saved the training.
    """
    workers = reference()
    if workers is None or hasattr(sys, "ps1"):
        return
    if (error := getattr(sys, "last_value", None)) is not None:
        printed = len(getattr(error, "__notes__", []))  # Python has shown the error already
        if workers.is_closed:
            workers.snapshots.keep_for(error, workers.updates, "no later one could be saved")
        else:
            workers.close(error)
        for note in getattr(error, "__notes__", [])[printed:]:
            print(note, file=sys.stderr)
    elif not workers.is_closed and _is_misread(workers):
        end_well(workers, nullcontext(), others_come=True)


def _is_misread(workers: Workers) -> bool:
    """Has any process read its own model, and never taken the trained weights?"""
    own = bool(workers.outdated.read_at) and not workers.given
    if not dist.is_initialized():
        return own
    try:
        return any(require_same_call(workers.started(), "the end of the script", own))
    except BaseException as error:  # another process has failed, or gone on
        workers.close(error)
        raise


def _keep(workers: Workers, last_call: AbstractContextManager[None], others_come: bool) -> bool:
    """Take the last snapshot. May the workers now end?"""
    pool = workers.started()
    if pool.has_other_callers and not (others_come and dist.is_initialized()):
        workers.snapshots.take(pool, workers.updates)
        return True
    is_taken = workers.given == workers.updates
    with last_call:
        is_saved = workers.snapshots.take(pool, workers.updates, "" if is_taken else STAYING)
        if not all(pool.gather(is_saved)):
            return is_taken
        if not workers.snapshots.link_all_parts(pool):  # then each must keep its own, if any is to
            workers.outdated.read_at = max(pool.gather(workers.outdated.read_at))
        return True
