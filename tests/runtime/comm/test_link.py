"""The transport's order of messages, against a link that forgives nothing, as NCCL's does not."""

import random
from collections import Counter, deque

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from helpers import APART, NAMES, assert_close, mlp, one_process, random_schedule, sized

import bubblelab as bl
from bubblelab.runtime.comm.transfer_order import Post, forwards_only, plan
from bubblelab.schedules.dependencies import needs, produces


def strict_link(plans, last_stage):
    """One serial queue a rank, no buffering, no tags: a send ends only with the receive that it meets."""
    todo, queues = [deque(steps) for steps in plans], [deque() for _ in plans]
    remote = {step.parcel for steps in plans for step in steps if isinstance(step, Post)}
    made, delivered = set(), set()

    def can_take(step):
        if not isinstance(step, Post):
            parcel = needs(step, last_stage)
            return parcel is None or parcel in (delivered if parcel in remote else made)
        # A receive cannot be posted before its header has said what to allocate.
        return step.parcel in (delivered if step.verb == "release" else made)

    moved = True
    while moved:
        moved = False
        for rank, (steps, queue) in enumerate(zip(todo, queues)):
            while steps and can_take(steps[0]):
                step, moved = steps.popleft(), True
                if not isinstance(step, Post):
                    made.add(produces(step, last_stage))
                elif step.verb != "release":
                    queue.append(step)
            other = queues[queue[0].peer] if queue and queue[0].verb == "send" else None
            if other and (other[0].verb, other[0].peer) == ("receive", rank):
                if (parcel := queue.popleft().parcel) != other.popleft().parcel:
                    return "wrong tensor"
                delivered.add(parcel)
                moved = True
    return "deadlock" if any(todo) or any(queues) else "passed"


def receive_just_before_use(schedule):
    """The control: the order that comes to mind first."""
    last, plans = schedule.virtual_stages - 1, plan(schedule)
    posts = {(step.verb, step.parcel): step for steps in plans for step in steps if isinstance(step, Post)}
    return [
        [
            step
            for a in row
            for step in (posts.get(("receive", needs(a, last))), a, posts.get(("send", produces(a, last))))
            if step
        ]
        for row in schedule.rows
    ]


def test_600_random_schedules_pass_and_the_control_fails():
    rng, ours, control = random.Random(0), Counter(), Counter()
    for _ in range(600):
        schedule = random_schedule(rng)
        last = schedule.virtual_stages - 1
        costs = bl.Costs([rng.choice((0, 1, 2.5)) for _ in range(last + 1)], comm=rng.choice((0, 3)))
        for plans in (plan(schedule), plan(schedule, costs)):
            ours[strict_link(plans, last)] += 1
            ours[strict_link([forwards_only(steps) for steps in plans], last)] += 1
        control[strict_link(receive_just_before_use(schedule), last)] += 1
    assert ours == {"passed": 2400}
    assert control["deadlock"] > 50 and control["wrong tensor"] > 50 and control["passed"] > 50


@pytest.mark.parametrize("name", NAMES)
def test_every_named_schedule_passes(name):
    for stages in (1, 2, 3, 5):
        for microbatches in (2 * stages, 2 * stages + 1, 4 * stages):
            schedule = sized(name, stages, microbatches)
            assert strict_link(plan(schedule), schedule.virtual_stages - 1) == "passed"


def test_each_send_is_waited_for_once_and_after_it_was_posted():
    for steps in plan(random_schedule(random.Random(1))):
        posts = [(step.verb, step.number) for step in steps if isinstance(step, Post)]
        for number in {number for verb, number in posts if verb != "receive"}:
            assert [verb for verb, each in posts if each == number] == ["send", "release"]


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(s, marks=pytest.mark.slow) for s in range(3, 15))]
)
def test_real_gloo_with_every_payload_blocking_and_untagged(seed, float64):
    rng = random.Random(seed)
    schedules = [s for s in (random_schedule(rng, 3) for _ in range(12)) if s.stages == 3]
    schedules += [sized(name, 3, 6) for name in NAMES]
    layers, x = mlp(6), torch.randn(7, 5)

    def work(rank, ranks):
        class Done:
            def wait(self):
                pass

        def blocking(post):
            def call(tensor, peer):
                post(tensor, peer, tag=0).wait()
                calls.append(peer)
                return Done()

            return call

        calls = []
        dist.isend, dist.irecv = blocking(dist.isend), blocking(dist.irecv)
        return [bl.run_step(layers, x, x, F.mse_loss, each, pace=APART).grads for each in schedules], len(
            calls
        )

    all_grads, calls = bl.launch(work, 3)[0]
    assert calls > 0
    for grads in all_grads:
        assert_close(grads, one_process(layers, x, x, F.mse_loss)[1])
