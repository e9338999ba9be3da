"""End a pipeline's workers, but only when what they have trained is safe."""

import sys
from contextlib import AbstractContextManager

import torch.distributed as dist

from .interrupts import interrupts
from .workers import Workers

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


def _keep(workers: Workers, last_call: AbstractContextManager[None], others_come: bool) -> bool:
    """Take the last snapshot. May the workers now end?"""
    pool = workers.started()
    if pool.has_other_callers and not (others_come and dist.is_initialized()):
        workers.snapshots.take(pool, workers.updates)
        return True
    is_taken = workers.given == workers.updates
    with last_call:
        is_saved = workers.snapshots.take(pool, workers.updates, "" if is_taken else STAYING)
        return all(pool.gather(is_saved)) or is_taken
