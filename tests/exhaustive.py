"""Search every order of a small schedule's actions, to prove what the puzzles' pars claim.

At each tick of a clock, every free rank starts any action that is ready, or waits. With whole-number costs
that reaches the timing of every valid schedule. The search shares no code with the simulator.
"""

from itertools import product
from math import inf
from typing import NamedTuple

import bubblelab as bl


class Microbatch(NamedTuple):
    scale: float
    begun: int  # how many actions of its path, down the model and back, have started
    ready: float  # when the next one may start
    owed: tuple[int, ...]  # the virtual stages whose W has not started


def order_within(deadline, like, costs, cap=inf, split=False):
    """A schedule with the placement of `like` that ends by `deadline` under `cap`, or None if there is none.

    With `split`, every backward is an I and a W. That covers whole backwards too: an I with its W
    straight after it holds as much as a B, and sends its gradient no later.
    """
    ranks, stages, home = range(like.stages), range(like.virtual_stages), like.placement
    durations, scales = costs.durations(len(stages)), costs.scales(like.microbatches)
    assert costs.bandwidth is None
    assert all(n % 1 == 0 for n in [costs.comm, *scales, *sum(durations.values(), [])])
    path = [(stage, "F") for stage in stages] + [(stage, "I" if split else "B") for stage in stages[::-1]]
    dead_ends = set()

    def unstarted(batch):
        return path[batch.begun :] + [(stage, "W") for stage in batch.owed]

    def hopeless(now, free, batches):
        """Has some rank more work left than time?"""
        ends = [max(now, time) for time in free]
        for batch in batches:
            for stage, kind in unstarted(batch):
                ends[home[stage]] += batch.scale * durations[kind][stage]
        return max(ends) > deadline

    def choices(rank, now, batches):
        held = 0
        ready = []
        for m, batch in enumerate(batches):
            left = [kind for stage, kind in unstarted(batch) if home[stage] == rank]
            held += left.count("W" if split else "B") - left.count("F")
            ahead = path[batch.begun :]
            if ahead and home[ahead[0][0]] == rank and batch.ready <= now:
                ready.append((*ahead[0], m))
            ready += [
                (stage, "W", m) for stage in batch.owed if home[stage] == rank and (stage, "I") not in ahead
            ]
        return [action for action in ready if action[1] != "F" or held + 1 <= cap]

    def start(actions, now, free, batches):
        free, batches = list(free), list(batches)
        for stage, kind, m in actions:
            batch = batches[m]
            end = free[home[stage]] = now + batch.scale * durations[kind][stage]
            if kind == "W":
                batches[m] = batch._replace(owed=tuple(other for other in batch.owed if other != stage))
            else:
                crosses = any(home[other] != home[stage] for other, _ in path[batch.begun + 1 :][:1])
                batches[m] = batch._replace(begun=batch.begun + 1, ready=end + costs.comm * crosses)
        return free, batches

    def finish(now, free, batches):
        """The actions still to start, in the order that they do."""
        # Micro-batches of one size differ only in name, so a state does not say which is which.
        nameless = sorted(batch._replace(ready=max(now, batch.ready)) for batch in batches)
        state = (now, *(max(now, time) for time in free), *nameless)
        if state in dead_ends or hopeless(now, free, batches):
            return None
        if not any(map(unstarted, batches)):
            return []
        options = [[*choices(rank, now, batches), None] for rank in ranks if free[rank] <= now]
        for chosen in product(*options):
            actions = [action for action in chosen if action]
            rest = finish(now + 1, *start(actions, now, free, batches))
            if rest is not None:
                return actions + rest
        dead_ends.add(state)
        return None

    owed = tuple(stages) if split else ()
    order = finish(0, [0] * like.stages, [Microbatch(scale, 0, 0, owed) for scale in scales])
    return order and bl.Schedule([action for action in order if home[action[0]] == rank] for rank in ranks)
