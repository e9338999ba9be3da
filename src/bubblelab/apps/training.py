"""Train a GPT on a text, saving as it goes, so that a run can be killed and resumed."""

import hashlib
import math
import warnings
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from tqdm import tqdm

from ..analysis.trace import Trace
from ..models.gpt import gpt, gpt_loss
from ..models.text import text_batch
from ..runtime.client.interrupts import interrupts
from ..runtime.client.pipeline import Pipeline
from ..runtime.host.machine import free_memory
from ..runtime.processes import torchrun
from ..schedules.schedule import Schedule
from .checkpoint import Checkpoint, Recipe, load, save


def open_run(path: Path, text: str | None, choices: dict[str, Any], device: str) -> Checkpoint:
    """The run saved at `path`, or a new one. `choices` are the parts of the recipe that the user named."""
    choices = {**choices, "text": hashlib.sha256(text.encode()).hexdigest() if text else Recipe.text}
    saved = torchrun.from_lead(lambda: load(path) if path.exists() else None, device)
    if saved is None:
        return Checkpoint(Recipe(**choices), [], {}, {})
    for name, value in choices.items():
        if (before := getattr(saved.recipe, name)) != value:
            what = "on another --text" if name == "text" else f"with --{name} {before}"
            raise ValueError(f"{path} was trained {what}; resume with the same, or give a new --checkpoint.")
    return saved


def train(
    run: Checkpoint,
    path: Path,
    text: str | None,
    schedule: Schedule,
    steps: int,
    every: int,
    device: str,
    replicas: int,
) -> tuple[list[float], Trace | None]:
    """Carry `run` on to `steps` steps in all. Returns all its losses, and the last step's trace."""
    recipe = run.recipe
    losses = list(run.losses)
    trace = None
    if len(losses) >= steps:
        return losses, None
    _require_room(recipe)
    layers = gpt(recipe.blocks, recipe.width, context=recipe.length, seed=recipe.seed)
    if run.model:
        nn.Sequential(*layers).load_state_dict(run.model)
    optimizer = partial(torch.optim.AdamW, lr=recipe.lr)
    autocast = torch.bfloat16 if recipe.bf16 else None
    pipeline = Pipeline(
        layers, gpt_loss, schedule, optimizer, clip=1.0, replicas=replicas, autocast=autocast, device=device
    )
    with (
        closing(pipeline),  # after an error the checkpoint has the weights, so no snapshot need stay on disk
        interrupts.noted(),
        warnings.catch_warnings(),
        tqdm(total=steps, initial=len(losses), unit="step", disable=not torchrun.is_lead(), delay=0.1) as bar,
    ):
        warnings.filterwarnings("ignore", "Update .* was skipped")  # here that ends the run
        if run.optimizer:
            pipeline.load_optimizer_state(run.optimizer)
        for step in range(len(losses), steps):
            with interrupts.deferred():
                result = pipeline.step(*text_batch(recipe.batch, recipe.length, step, text))
                if not math.isfinite(result.loss + (result.grad_norm or 0)):
                    raise RuntimeError(
                        f"Training diverged at step {step + 1}, which was not saved; try a lower --lr."
                    )
                losses.append(result.loss)
                trace = result.trace
                bar.set_postfix(loss=f"{result.loss:.3f}", refresh=False)
                bar.update()
                if len(losses) % every == 0 or len(losses) == steps or interrupts.pending():
                    _save(replace(run, losses=losses), pipeline, path)
    return losses, trace


def _save(run: Checkpoint, pipeline: Pipeline, path: Path) -> None:
    # Without the groups' settings, which the recipe decides.
    optimizer = {name: dict(state) for name, state in pipeline.optimizer_state().items()}
    run = replace(run, model=pipeline.state_dict(), optimizer=optimizer)
    if torchrun.is_lead():
        save(run, path)


def _require_room(recipe: Recipe) -> None:
    """Weights, gradients and Adam's moments take 16 bytes a parameter, and saving makes a copy."""
    weights = 32 * (12 * recipe.blocks * recipe.width + recipe.length) * recipe.width
    one_block = 4 * recipe.batch * recipe.length * (16 * recipe.width + 256)
    if weights + one_block > free_memory():
        raise ValueError(
            f"This run needs over {(weights + one_block) / 2**30:,.0f} GiB, and {free_memory() / 2**30:.0f} "
            "are free; lower --blocks, --width, --batch or --length."
        )
