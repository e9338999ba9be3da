"""A model and a cluster in; its layouts out, ranked, with their settings.

>>> llama = plan("llama3-70b", Cluster(64), batch=512)
>>> layout = llama.estimate(tensor=8, stages=4, microbatch=1)
>>> layout.data, layout.microbatches, layout.trace.label
(2, 256, '1F1B, S=4, M=256: simulated')
"""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import Any

from ...arguments import require_count
from ...files import read_json
from ...tables import table
from .choices import RECOMPUTE, best_of, options
from .cluster import Cluster
from .config import from_config
from .deepspeed import deepspeed_settings
from .job import BatchShape, Job
from .layers import Split
from .layout import Layout
from .megatron import megatron_environment, megatron_flags, megatron_layout
from .model import Model
from .presets import PRESETS
from .ranking import Ranking, leanest
from .torchtitan import torchtitan_settings

USUAL_TOKENS = 2**22  # in one step
CHOICES = ["TP", "CP", "EP", "PP", "v", "DP", "ZeRO", "micro", "M", "recompute"]
FIGURES = ["GB a GPU", "bubble", "step, s", "MFU"]


@dataclass(frozen=True, repr=False)
class Plan:
    model: Model
    cluster: Cluster
    batch: BatchShape

    @cached_property
    def job(self) -> Job:
        return Job(self.model, self.cluster, self.batch)

    @cached_property
    def layouts(self) -> Sequence[Layout]:
        """Those that fit, quickest first."""
        return Ranking(self.job)

    @cached_property
    def reason(self) -> str:
        """Why there are no layouts."""
        return "" if self.layouts else _why_none(self.job)

    @property
    def parameters(self) -> int:
        return self.model.parameters

    def estimate(
        self,
        tensor: int = 1,
        stages: int = 1,
        chunks: int = 1,
        zero: int = 1,
        recompute: bool | str = False,
        *,
        context: int = 1,
        experts: int = 1,
        expert_tensor: int = 1,
        schedule: str | None = None,
        microbatch: int | None = None,
        layers: Sequence[int] | None = None,
    ) -> Layout:
        """One layout of your choice, whether or not it fits. The GPUs left over become replicas."""
        if not isinstance(recompute, int | str) or recompute not in RECOMPUTE:
            raise ValueError(f'recompute must be False, "selective" or "full"; got {recompute!r:.60}.')
        job = self.job
        if microbatch is not None:
            job = replace(job, batch=self.batch._replace(microbatch=require_count("microbatch", microbatch)))
        split = Split(tensor, context, experts, expert_tensor)
        chunks = require_count("chunks", chunks)
        return best_of(job, options(job, split, stages, zero, RECOMPUTE[recompute], chunks, schedule, layers))

    def megatron_flags(self, choice: int = 0) -> list[str]:
        """`layouts[choice]` as flags."""
        return megatron_flags(self.job, self._chosen(choice))

    def megatron_environment(self, choice: int = 0) -> dict[str, str]:
        """The environment variables without which Megatron-LM refuses those flags."""
        return megatron_environment(self._chosen(choice))

    def megatron_layout(self, choice: int | Layout = 0) -> str:
        """The cut of `layouts[choice]`, or of what `estimate` gave, for --pipeline-model-parallel-layout."""
        return megatron_layout(self.job, self._own(choice))

    def torchtitan_settings(self, choice: int | Layout = 0, csv: str | Path | None = None) -> dict[str, Any]:
        """`layouts[choice]`, or what `estimate` gave. An order that torchtitan lacks is written to `csv`."""
        return torchtitan_settings(self.job, self._own(choice), csv)

    def deepspeed_settings(self, choice: int = 0) -> dict[str, Any]:
        return deepspeed_settings(self.batch, self._chosen(choice))

    def table(self, rows: int = 10) -> str:
        cluster = self.cluster
        lines = [
            f"{self.model.name}: {self.parameters:,} parameters, {self.batch.sequences:,} sequences "
            f"of {self.batch.length:,} tokens a step.",
            f"On {cluster.gpus:,} GPUs of {cluster.memory_gb:g} GB and {cluster.tflops:g} TFLOP/s. "
            "Estimated, not measured.",
            *self.model.notes,
        ]
        shown = self.layouts[:rows]
        body = [[place, *_cells(layout)] for place, layout in enumerate(shown, start=1)]
        lines.append(self.reason or table([["#", *CHOICES, *FIGURES, ""], *body], left=()))
        frameworks = dict.fromkeys(each.framework for each in shown)
        if frameworks:
            lines.append(f"Memory is that of {'; or of '.join(frameworks)}.")
        return "\n".join(lines)

    def __repr__(self) -> str:
        return self.table()

    def _own(self, choice: int | Layout) -> Layout:
        if not isinstance(choice, Layout):
            return self._chosen(choice)
        sequences = choice.data * choice.microbatches * choice.microbatch
        if (sum(choice.layers), sequences) != (self.model.layers, self.batch.sequences):
            raise ValueError(
                "That layout is for another model or batch; export it from the plan that gave it."
            )
        return choice

    def _chosen(self, choice: int) -> Layout:
        if not isinstance(choice, Integral):
            raise ValueError(f"Give a place in plan.layouts, such as 0; got {choice!r:.40}.")
        try:
            return self.layouts[int(choice)]
        except IndexError:
            raise ValueError(
                self.reason or f"This plan has {len(self.layouts)} layouts; got {choice}."
            ) from None


def plan(
    model: str | Path | Mapping[str, Any] | Model,
    cluster: Cluster,
    batch: int | None = None,
    sequence: int | None = None,
    microbatch: int | None = None,
) -> Plan:
    """For each tensor, context and pipeline size, and for ZeRO-3, the quickest layout that fits.

    `model` is a preset's name, the path of a config.json, or its contents as a dict.
    `batch` and `microbatch` count sequences.
    """
    model = as_model(model)
    if not isinstance(cluster, Cluster):
        raise ValueError(f"Expected a cluster, such as bl.Cluster(gpus=64); got {cluster!r:.60}.")
    length = model.sequence if sequence is None else require_count("sequence", sequence)
    size = None if microbatch is None else require_count("microbatch", microbatch)
    sequences = _usual_batch(cluster, length, size or 1) if batch is None else require_count("batch", batch)
    return Plan(model, cluster, BatchShape(sequences, length, size))


def as_model(model: str | Path | Mapping[str, Any] | Model) -> Model:
    if not isinstance(model, str | Path):
        return model if isinstance(model, Model) else from_config(model)
    if str(model).lower() in PRESETS:
        return PRESETS[str(model).lower()]
    path = Path(model, "config.json") if os.path.isdir(model) else Path(model)
    if os.path.exists(path) or path.suffix == ".json":
        return from_config(read_json(path), path.name)
    raise ValueError(
        f"There is no preset called {model!r:.60}; choose from {', '.join(PRESETS)}, "
        "or give the path of a config.json."
    )


def _cells(layout: Layout) -> list[object]:
    axes = [layout.tensor, layout.context, layout.experts, layout.stages, layout.chunks, layout.data]
    choices = [*axes, layout.zero, layout.microbatch, layout.microbatches, layout.recompute or "no"]
    figures = [
        f"{layout.memory_gb:.1f}",
        f"{layout.bubble:.1%}",
        f"{layout.step_seconds:.2f}",
        f"{layout.mfu:.1%}",
    ]
    return [*choices, *figures, "overlapped" if layout.schedule == "interleaved_overlap" else ""]


def _usual_batch(cluster: Cluster, length: int, microbatch: int) -> int:
    """About four million tokens, rounded up so that every GPU, or else every node, can be a replica."""
    wanted = max(1, USUAL_TOKENS // (length * microbatch))
    replicas = cluster.gpus
    if replicas > wanted:
        replicas //= math.gcd(cluster.gpus, cluster.node_size)
    return microbatch * replicas * math.ceil(wanted / replicas)


def _why_none(job: Job) -> str:
    model, cluster, batch = job.model, job.cluster, job.batch
    least = leanest(job)
    if least is None:
        return (
            f"Nothing fits: {cluster.gpus:,} GPUs do not factor into a tensor size that divides "
            f"{model.kv_heads} key-value heads and {batch.length:,} tokens, "
            f"a pipeline of at most {model.layers} stages, and replicas "
            f"that divide {batch.sequences:,} sequences into micro-batches of {batch.microbatch or 1}. "
            "Change the batch or the number of GPUs."
        )
    # Enough decimals that what is needed never reads the same as what there is.
    digits = next((n for n in range(1, 9) if round(least.memory_gb, n) > cluster.memory_gb), 9)
    remedy = "shorter sequences" if least.activations_gb > least.memory_gb / 2 else "more GPUs"
    return (
        f"Nothing fits: the leanest layout needs {least.memory_gb:,.{digits}f} GB a GPU, "
        f"{least.activations_gb:,.1f} of it for activations, "
        f"and a GPU has {cluster.memory_gb:g}. Try {remedy}."
    )
