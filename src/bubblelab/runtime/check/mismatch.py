"""The error for a result that would not be one process's, and what it says of each cause."""

import math

from ..options import Options
from ..processes.failures import Failure

OTHER_MEANING = (
    "give per_microbatch=True, to train on the mean of the micro-batches' own losses, as Megatron-LM and "
    "PyTorch do"
)
STATE_IT = (
    "say what the loss divides by, with reduction='sum', 'mean' or 'tokens', or with loss_weight=, a "
    "function of the targets"
)
ONE_SAMPLE = "keep a pair that the loss compares in one sample"
ON_ITS_OWN = "treat each sample on its own (pad_packed_sequence needs total_length= for that)"
ONLY_A_LOG = "If it is only a log, remove it: it would never reach you"
CUTS = "input_dims= and target_dims= say which dimension holds the samples, or that all share a tensor"

# Each cause, and its remedy.
LAYERS_MIX = (
    "a layer mixes samples or keeps state from one call to the next, or the batch is cut along the wrong "
    "dimension",
    f"{ON_ITS_OWN}, or {OTHER_MEANING}; {CUTS}",
)
OUTPUTS_MIX = (
    "a layer mixes samples or flattens them out of order, or the batch is cut along the wrong dimension",
    f"{ON_ITS_OWN}, or give per_microbatch=True to run each micro-batch by itself; {CUTS}",
)
LOSS_MIXES = (
    "the loss compares samples with each other (in-batch negatives, a maximum, a clamp or a root of a "
    "mean), adds terms that divide by different counts, or adds a number to its divisor",
    f"make it a sum over samples, divided by one count, which loss_weight= can state; {ONE_SAMPLE}; or "
    f"{OTHER_MEANING}",
)
LATE_COUNT = (
    "what the loss divides by depends on something that comes through the layers, such as a mask or a task, "
    "which is known too late; or it is not a sum over samples",
    f"give that in the targets, or give loss_weight=; or {OTHER_MEANING}",
)
LOSS_IN_LAYERS = (
    "the layers compute a loss of their own, which mixes samples, as a router's balance loss does, or "
    "divides by a count of its own",
    f"{STATE_IT}; or {OTHER_MEANING}",
)
OWN_GRADIENT = (
    "the losses agree, so a layer adds a gradient of its own, which is counted once for each forward; or "
    "the loss compares samples, and its value does not show that yet, as at the start of DPO",
    f"return a layer's own loss with its output; {ONE_SAMPLE}; or {OTHER_MEANING}",
)
EQUAL_WEIGHTS = (
    "PyTorch's runtime counts every micro-batch equally, and these have different padding, sizes or class "
    "weights; or the loss is not a sum over samples",
    "have loss_fn return its sum over the whole batch's count, with scale_grads=False; or use bl.Pipeline, "
    "which does that; or give per_microbatch=True to keep PyTorch's meaning",
)
ROUTER_LOSS = (
    "the router's auxiliary loss mixes samples: it balances the experts over all the tokens that it sees at "
    "once",
    f"{OTHER_MEANING} (add reduction='tokens' to weigh each by its real labels); or, to leave that loss out, "
    "set output_router_logits to false in the model's config",
)
MOVING_STATE = (
    "each forward moves it, as with spectral_norm or a moving average, and a step has a forward for each "
    "micro-batch",
    f"put that layer in eval mode, or {OTHER_MEANING}",
)


class MismatchError(ValueError):
    """The pipeline's result would not be what one process gets. No weight has moved."""

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of the toolkit's own frames."""
        return [f"MismatchError: {self}", *getattr(self, "__notes__", [])]


def differs(size: float, where: str, samples: int, cause: str, remedy: str) -> MismatchError:
    return MismatchError(
        f"On {samples} samples, {where} differs by {percent(size)} between running them together, as one "
        f"process would, and apart, as micro-batches do. Likely cause: {cause}. Remedy: {remedy}."
    )


def order_matters(size: float, where: str) -> MismatchError:
    return MismatchError(
        f"Under the schedule, {where} differs by {percent(size)} from running the micro-batches in turn. "
        "Likely cause: a forward stores a value that a backward or a recomputation reads after the next "
        "forward has replaced it, or it runs a backward of its own. Remedy: keep that value in a local "
        "variable; or leave out recompute=True, which restores only the layers' own attributes and buffers. "
        "If a layer's own checkpoint holds a BatchNorm, use recompute=True in its place."
    )


def replicas_differ(size: float, where: str) -> MismatchError:
    return MismatchError(
        f"With replicas, {where} differs by {percent(size)} from running the micro-batches in turn. Likely "
        "cause: a layer or the loss keeps state from one call to the next, and each replica's has seen only "
        "its own micro-batches. Remedy: freeze that state, or use replicas=1."
    )


def wrongly_stated(options: Options) -> tuple[str, str]:
    option = "loss_weight" if options.loss_weight else f"reduction={options.reduction!r}"
    return f"{option} is not what this loss divides by", f"mend it or leave it out; or {OTHER_MEANING}"


def batch_norm(name: str) -> tuple[str, str]:
    return (
        f"layer {name} is a BatchNorm, which takes its statistics from one micro-batch at a time",
        f"use LayerNorm or GroupNorm, put it in eval mode, or {OTHER_MEANING}",
    )


def known_to_differ(cause: str, remedy: str) -> MismatchError:
    return MismatchError(f"The result would differ from one process's, because {cause}. Remedy: {remedy}.")


def must_be_stated(reason: str) -> MismatchError:
    return MismatchError(f"The result cannot be checked against one process: {reason}. Remedy: {STATE_IT}.")


def cannot_run(failure: Failure) -> MismatchError:
    return MismatchError(
        "A micro-batch runs by itself, but the check could not run copies of the layers on several, "
        f"together and apart ({failure.kind}: {failure.message:.200}). Likely cause: something that all "
        f"samples share was cut, or something of each sample's own was not. Remedy: {CUTS}. If the cut is "
        "right, compare the result yourself, and then give reduction= and check=False."
    )


def percent(size: float) -> str:
    return f"{100 * size:.3g}%" if math.isfinite(size) else "an amount that is not finite"
