"""Lab 10's checks on measured steps: one that the learner records, and one from a fork of Megatron-LM."""

import os
import re
import time
from pathlib import Path
from random import Random
from statistics import median
from tempfile import TemporaryDirectory

import torch
from torch.nn.functional import mse_loss

import bubblelab as bl

from ...analysis.cluster_steps import cluster_step
from ...analysis.costs import Costs
from ...analysis.explanation import Explanation
from ...analysis.simulation import simulate
from ...analysis.trace import Trace
from ...schedules.catalog import schedule
from ..checking.attempt import Attempt
from ..exercise import Answer, Case, Wrong
from . import expect, orders, rewards

MICROBATCHES = 4
LEAST_GAIN = 0.06  # seconds
FORECAST_SLACK = 0.005  # seconds
LATE = 0.5  # seconds
EVERY_FILE = "Give each rank's file a name of its own, and wait at a barrier until all are written."


def _record(attempt: Attempt, stages: int, steps: int, wanted: int, folder: Path) -> object:
    """What the answer returns on rank 0, in a job on PyTorch's Schedule1F1B."""

    def script(answer: Answer, rank: int, ranks: int) -> object:
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B  # slow, and only this needs it

        os.environ["KINETO_LOG_LEVEL"] = "6"  # or the profiler announces each start and stop
        stage = PipelineStage(torch.nn.Linear(64, 64), rank, ranks, torch.device("cpu"))
        runtime = Schedule1F1B(stage, MICROBATCHES, loss_fn=mse_loss)
        batch = torch.ones(64 * MICROBATCHES, 64)
        taken = 0

        def train_step() -> None:
            nonlocal taken
            with torch.profiler.record_function(f"training step {taken}"):
                runtime.step(*([batch] if rank == 0 else []), target=batch)
            taken += 1
            if taken == steps == wanted + 1 and rank == ranks - 1:
                time.sleep(LATE)  # so that an answer which does not wait for this rank's file misses it

        try:
            trace = answer(stage, train_step, steps, wanted, folder)
        except (ValueError, OSError) as error:
            if taken == steps and 0 < (files := len(list(folder.glob("*.json")))) < ranks:
                raise Wrong(f"{error}\nThe folder had {files} of {ranks} files. {EVERY_FILE}") from None
            raise
        if taken != steps:
            raise Wrong(f"The job must take {steps} steps, recorded or not; rank {rank} took {taken}.")
        return trace

    return attempt.launch(script, stages, "Every rank must take every step, and reach every barrier.")[0]


def check_profile(attempt: Attempt, stages: int, steps: int, wanted: int) -> None:
    with TemporaryDirectory(prefix="bubblelab-") as folder:
        trace = _record(attempt, stages, steps, wanted, Path(folder))
        profiles = [file.read_bytes() for file in Path(folder).glob("*.json")]
    if len(profiles) != stages:
        raise Wrong(f"Expected a .json file in the folder from each of {stages} ranks; got {len(profiles)}.")
    for profile in profiles:
        recorded = sorted(map(int, re.findall(rb"training step (\d+)", profile)))
        if recorded != [wanted]:
            raise Wrong(f"Expected a profile of step {wanted} alone, counting from 0; got steps {recorded}.")
    order = schedule("1f1b", stages, MICROBATCHES)
    if not isinstance(trace, Trace) or trace.kind != "measured" or trace.schedule != order:
        raise Wrong(f"On rank 0, expected the bl.Trace of all the ranks' files; got {trace!r:.60}.")


def reward_profile(attempt: Attempt) -> None:
    with TemporaryDirectory(prefix="bubblelab-") as folder:
        trace = _record(attempt, stages=2, steps=3, wanted=1, folder=Path(folder))
    assert isinstance(trace, Trace)  # the check has passed
    rewards.show(bl.plot(trace))
    print("You recorded this step. Its layers are tiny, so nearly all its time lies between actions.")


def real_step(rng: Random) -> Case:
    name = rng.choice(["megatron_step_5", "megatron_step_10"])
    return {"step": cluster_step(name), "layers": rng.randint(1, 6)}


def _with_layers(times: list[float], layers: int, counts: list[int]) -> list[float]:
    """Each stage's time, once it has its count of layers in place of `layers`."""
    layer = median(times) / layers
    return [time + (count - layers) * layer for time, count in zip(times, counts)]


def check_recut(attempt: Attempt, step: Trace, layers: int) -> None:
    answer = expect.plain(attempt.call())
    answer = expect.items(answer, 4, "the stage, the overhead, a list of counts and the gain")
    report = Explanation(step)
    times = report.costs.durations(step.schedule.virtual_stages)
    slowest = times["F"].index(max(times["F"]))
    if expect.number(answer[0], "The stage") != slowest:
        advice = "Give a virtual stage, and not a rank. Are all of that rank's chunks slow?"
        raise expect.fault(f"Virtual stage {answer[0]:g} is not the slow one.\n{advice}", step)
    overhead = expect.number(answer[1], "The overhead")
    if abs(overhead - report.causes["overhead"]) > FORECAST_SLACK:
        advice = "A replay still has the waits for other ranks' work. The overhead is what it does not have."
        raise Wrong(f"The overhead is not {overhead:g} s.\n{advice}")

    counts = orders.counts(answer[2], len(times["F"]), "counts of layers (one for each virtual stage)")
    if sum(counts) != layers * len(counts) or 0 in counts[:slowest] + counts[slowest + 1 :]:
        wanted = f"{layers * len(counts)} layers in all, and at least one on every stage but the slow one"
        raise Wrong(f"Expected {wanted}; got {counts}.")
    costs = Costs(_with_layers(times["F"], layers, counts), _with_layers(times["B"], layers, counts))
    recut = simulate(step.schedule, costs)
    gain = report.makespans["stages"] - recut.makespan
    if gain < LEAST_GAIN:
        advice = (
            "Layers that move to another chunk of the slow stage's rank leave that rank as busy. Give them "
            "to stages that run while their own rank would be waiting."
        )
        raise expect.fault(f"These counts gain less than {LEAST_GAIN} s.\n{advice}", recut)
    forecast = expect.number(answer[3], "The gain")
    if abs(forecast - gain) > FORECAST_SLACK:
        advice = "Simulate both cuts and subtract. A cut removes neither the overhead nor the extra work."
        raise Wrong(f"The gain: {forecast:g} s is too {'high' if forecast > gain else 'low'}.\n{advice}")
