"""A layout in the words of Megatron-LM and of DeepSpeed. docs/planner.md names the sources."""

from typing import Any

from .estimate import BatchShape, Layout


def megatron_flags(batch: BatchShape, layout: Layout) -> list[str]:
    """The layout and the batch. The data-parallel size has no flag: it is what the GPUs leave over."""
    flags = [
        f"--tensor-model-parallel-size {layout.tensor}",
        f"--pipeline-model-parallel-size {layout.stages}",
    ]
    if layout.stages > 1 and layout.data > 1:
        # The estimates put a pipeline's ranks side by side. Megatron-LM's default does that for replicas.
        flags.append("--use-tp-pp-dp-mapping")
    if layout.chunks > 1:
        flags.append(f"--num-virtual-stages-per-pipeline-rank {layout.chunks}")
    if layout.light_ends:
        flags.append("--account-for-embedding-in-pipeline-split --account-for-loss-in-pipeline-split")
    flags.append(f"--micro-batch-size {batch.microbatch}")
    flags.append(f"--global-batch-size {batch.sequences}")
    flags.append(f"--seq-length {batch.length}")
    if layout.tensor > 1:
        flags.append("--sequence-parallel")
    if layout.zero > 0:
        flags.append("--use-distributed-optimizer")
    if layout.zero == 3:
        flags.append("--use-megatron-fsdp --data-parallel-sharding-strategy optim_grads_params")
        flags.append("--ckpt-format fsdp_dtensor")  # its FSDP refuses the default format
    if layout.recompute:
        flags.append("--recompute-granularity full --recompute-method uniform --recompute-num-layers 1")
    flags.append("--bf16")
    return flags


def deepspeed_settings(batch: BatchShape, layout: Layout) -> dict[str, Any]:
    """`json` holds keys that the engine reads from its config. The stages and the cut are not among them."""
    config = {
        "train_batch_size": batch.sequences,
        "train_micro_batch_size_per_gpu": batch.microbatch,
        "gradient_accumulation_steps": layout.microbatches,
        "zero_optimization": {"stage": layout.zero},
        "bf16": {"enabled": True},
    }
    return {"json": config, "PipelineModule": _pipeline_module(layout), "notes": _deepspeed_notes(layout)}


def _pipeline_module(layout: Layout) -> dict[str, int | str] | None:
    """The arguments of DeepSpeed's PipelineModule, if there is a pipeline."""
    if layout.stages == 1:
        return None
    return {
        "num_stages": layout.stages,
        "partition_method": "parameters",
        "activation_checkpoint_interval": 1 if layout.recompute else 0,
    }


def _deepspeed_notes(layout: Layout) -> list[str]:
    """What of the layout no setting can ask for."""
    notes = []
    if layout.chunks > 1:
        notes.append("DeepSpeed does not interleave, so its bubble is that of v=1.")
    if layout.tensor > 1:
        notes.append(f"The layers must do the tensor parallelism ({layout.tensor} ways) themselves.")
    if layout.tensor > 1 and layout.stages > 1:
        sizes = f"num_pp={layout.stages}, num_mp={layout.tensor}, num_dp={layout.data}"
        notes.append(
            f"Give PipelineModule topology=PipeModelDataParallelTopology({sizes}) in place of num_stages."
        )
    if layout.recompute and layout.stages == 1:
        notes.append("Turn on recomputation in the model itself.")
    return notes
