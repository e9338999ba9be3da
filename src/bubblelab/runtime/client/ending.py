"""End a pipeline's workers, but only when what they have trained is safe."""

import atexit
import sys
import weakref
from contextlib import AbstractContextManager, nullcontext

import torch.distributed as dist

from ..processes.torchrun import is_lead
from .agreement import require_same_call
from .interrupts import Terminated, interrupts
from .snapshots import Snapshots
from .workers import Workers

THE_END = "the end of the pipeline"
STAYING = " The workers stay, since they have the only copy: take state_dict(), and close() again."


def cuts_short(error: BaseException | None, workers: Workers) -> bool:
    """Has this ended the run before its time? sys.exit has not, once the weights have been taken."""
    if isinstance(error, SystemExit):
        return not workers.is_taken
    return isinstance(error, Exception | KeyboardInterrupt | Terminated)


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
        if workers.snapshots.may_be_missed and "ipykernel" not in sys.modules:
            atexit.unregister(_leave_if_missed)  # only the last run's, or a sweep would fill the disk
            atexit.register(_leave_if_missed, workers.snapshots)


def end_unclosed(workers: Workers) -> None:
    """Its pipeline has gone, as when `main()` returns. That may be on this process alone."""
    if not workers.is_taken and workers.pool and workers.pool.is_open:
        end_well(workers, nullcontext(), others_come=False)


@interrupts.handlers_put_off()
def end_with_the_script(reference: weakref.ref[Workers]) -> None:
    """An error that ends the script leaves the last update on disk. At a prompt, an error ends nothing."""
    workers = reference()
    if workers is None or hasattr(sys, "ps1"):
        return
    if (error := getattr(sys, "last_value", None)) is not None:
        printed = len(getattr(error, "__notes__", []))  # Python has shown the error already
        if not workers.is_closed:
            workers.close(error)
        elif workers.snapshots.folder or not workers.has_failed:  # or that failure has said what was lost
            workers.snapshots.keep_for(error, workers.updates, "no later one could be saved")
        for note in getattr(error, "__notes__", [])[printed:]:
            print(note, file=sys.stderr)
    elif not workers.is_closed and _may_any_miss_it(workers):
        end_well(workers, nullcontext(), others_come=True)
        _leave_if_missed(workers.snapshots)


def _may_any_miss_it(workers: Workers) -> bool:
    pool = workers.started()
    own = not workers.is_taken and (bool(workers.outdated.read_at) or workers.snapshots.may_be_missed)
    if not dist.is_initialized():  # so the others cannot be asked
        return own or (pool.has_other_callers and not workers.is_taken)
    try:
        return any(require_same_call(pool, "the end of the script", own))
    except BaseException as error:  # another process has failed, or gone on
        workers.close(error)
        raise


def _leave_if_missed(snapshots: Snapshots) -> None:
    if snapshots.may_be_missed and (is_lead() or not snapshots.is_whole):
        snapshots.leave("The script never took the pipeline's last weights, and its own model lacks them.")


def _keep(workers: Workers, last_call: AbstractContextManager[None], others_come: bool) -> bool:
    """Take the last snapshot. May the workers now end?"""
    pool, snapshots = workers.started(), workers.snapshots
    if pool.has_other_callers and not (others_come and dist.is_initialized()):
        snapshots.take(pool, workers.updates)
        snapshots.ended_alone = True
        return True
    with last_call:
        is_saved = snapshots.take(pool, workers.updates, "" if workers.is_taken else STAYING)
        if not all(pool.gather(is_saved)):
            return workers.is_taken
        if not snapshots.link_all_parts(pool):  # then each must keep its own, if any is to
            workers.outdated.read_at = max(pool.gather(workers.outdated.read_at))
        return True
