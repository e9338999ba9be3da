"""Train one small GPT under each of the four core schedules, and hold each against its promises."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from tqdm import tqdm

from ..analysis.costs import Costs
from ..analysis.formulas import bubble_formula
from ..analysis.trace import Trace
from ..models.gpt import gpt, gpt_loss
from ..models.text import text_batch
from ..runtime.client.pipeline import Pipeline
from ..runtime.client.run_step import run_step
from ..schedules import catalog
from ..schedules.schedule import Schedule
from ..tables import table

STAGES = 4
MICROBATCHES = 8
BLOCKS = 8
BATCH = 16
LENGTH = 48
CHUNKS = {"naive": 1, "gpipe": 1, "1f1b": 1, "interleaved": 2}
PACE = Costs(forward=0.06, backward=0.12)  # of a whole rank; well above its real compute on a laptop


@dataclass(frozen=True)
class DemoResult:
    losses: list[float]
    gradient_difference: float  # the largest, from one process, on the first batch
    trace: Trace  # of one paced step


def compare_schedules(text: str | None, steps: int, device: str) -> list[DemoResult]:
    inputs, targets = text_batch(BATCH, LENGTH, 0, text)
    alone = nn.Sequential(*gpt(BLOCKS))
    gpt_loss(alone(inputs), targets).backward()
    expected = {name: parameter.grad for name, parameter in alone.named_parameters()}

    results = []
    with tqdm(total=len(CHUNKS) * steps, unit="step", disable=None) as bar:
        for name, chunks in CHUNKS.items():
            bar.set_description(catalog.title(name))
            schedule = catalog.schedule(name, STAGES, MICROBATCHES, chunks)
            layers = gpt(BLOCKS)
            cuts = _cuts(schedule)
            pace = PACE.per_chunk(chunks)
            paced = run_step(layers, inputs, targets, gpt_loss, schedule, cuts=cuts, pace=pace, device=device)
            difference = max(_difference(paced.grads[key], grad) for key, grad in expected.items())
            losses = []
            optimizer = partial(torch.optim.AdamW, lr=3e-3)
            with Pipeline(layers, gpt_loss, schedule, optimizer, cuts=cuts, device=device) as pipeline:
                for step in range(steps):
                    losses.append(pipeline.step(*text_batch(BATCH, LENGTH, step, text)).loss)
                    bar.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
                    bar.update()
            results.append(DemoResult(losses, difference, paced.trace))
    return results


def report(results: list[DemoResult]) -> str:
    rows = [
        ["", "first", "last", "largest gradient", "predicted", "paced", "peak activation bytes"],
        ["schedule", "loss", "loss", "difference", "bubble", "bubble", "by rank"],
    ]
    for result in results:
        trace = result.trace
        chunks = CHUNKS[trace.name]
        name = catalog.title(trace.name) + (f", v={chunks}" if chunks > 1 else "")
        losses = [f"{result.losses[0]:.3f}", f"{result.losses[-1]:.3f}"]
        predicted = float(bubble_formula(trace.name, STAGES, MICROBATCHES, chunks) or 0)
        bubbles = [f"{predicted:.1%}", f"{trace.bubble:.1%}"]
        peaks = " ".join(f"{peak / 1e6:5.1f}" for peak in trace.peak_bytes)
        rows.append([name, *losses, f"{result.gradient_difference:.1e}", *bubbles, f"{peaks} MB"])
    lines = [
        f"A GPT of {BLOCKS} blocks, {len(results[0].losses)} steps, S={STAGES}, M={MICROBATCHES}, "
        f"on {results[0].trace.device}. Gradients are float32, against one process.",
        "",
        table(rows),
    ]
    if disturbed := [catalog.title(result.trace.name) for result in results if result.trace.disturbed]:
        lines += [
            "",
            f"The paced step was disturbed under {', '.join(disturbed)}: the machine was too busy",
            "to keep the pace, so that bubble is not the schedule's own. Close other programs and run again.",
            "Losses, gradients and bytes are not affected.",
        ]
    return "\n".join(lines)


def _difference(found: Tensor | None, expected: Tensor | None) -> float:
    assert found is not None and expected is not None, "every parameter of the GPT has a gradient"
    return float((found - expected).abs().max())


def _cuts(schedule: Schedule) -> list[int]:
    """The same number of blocks in each virtual stage; the embedding and the head join the two ends."""
    blocks = BLOCKS // schedule.virtual_stages
    return [0, *range(1 + blocks, 1 + BLOCKS, blocks), BLOCKS + 2]
