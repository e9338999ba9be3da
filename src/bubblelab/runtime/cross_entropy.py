"""Give each mean cross-entropy inside a loss function the whole batch's divisor.

Cross-entropy divides by the real tokens, or their class weights, and these differ between micro-batches. A
loss may have several such terms, each with its own divisor, so one weight for the whole loss will not do.
"""

import inspect
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

Site = tuple[tuple[str, int, int], ...]  # a place in the code, and the places that led to it
WATCHERS_OWN = ("this_call", "__torch_function__")


class Call(NamedTuple):
    """Names one call inside a loss function, the same in every micro-batch that makes it."""

    site: Site
    repeat: int  # in a loop


class Watcher(TorchFunctionMode):
    """Sees each torch function that a loss function calls."""

    def __init__(self) -> None:
        self.repeats: Counter[Site] = Counter()

    def watch(self, fn: Callable[[Any, Any], Any], output: Any, targets: Any) -> Any:
        with self:
            return fn(output, targets)

    def this_call(self) -> Call:
        places = []
        frame = inspect.currentframe()
        while frame and frame.f_code is not Watcher.watch.__code__:
            if frame.f_code.co_name not in WATCHERS_OWN:
                places.append((frame.f_code.co_filename, frame.f_code.co_firstlineno, frame.f_lasti))
            frame = frame.f_back
        site = tuple(places)
        self.repeats[site] += 1
        return Call(site, self.repeats[site])


def is_cross_entropy(func: object, args: tuple) -> bool:
    """With class numbers for targets. With probabilities it is a plain mean."""
    return func in (F.cross_entropy, F.nll_loss) and not args[1].is_floating_point()


def token_weights(args: tuple, kwargs: Mapping[str, Any]) -> Tensor:
    """What each target adds to the divisor of a cross-entropy with these arguments."""
    targets = args[1]
    real = targets != kwargs["ignore_index"]
    if kwargs["weight"] is None:
        return real.double()
    return kwargs["weight"].double()[(targets * real).long()] * real


class Redivide(Watcher):
    """Each mean cross-entropy should divide by `own[call]`, and is made to divide by `wanted[call]`."""

    def __init__(self, own: Mapping[Call, float], wanted: Mapping[Call, float]) -> None:
        super().__init__()
        self.own = own
        self.wanted = wanted

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not is_cross_entropy(func, args) or kwargs["reduction"] != "mean":
            return func(*args, **kwargs)
        call = self.this_call()
        divisor = float(token_weights(args, kwargs).sum())
        if divisor != self.own.get(call):
            raise ValueError(
                "what the loss divides by depends on the model's output; give loss_weight=, "
                "a function of the targets that returns what the loss divides by"
            )
        if divisor == self.wanted[call]:  # no padding, as is usual
            return func(*args, **kwargs)
        return func(*args, **{**kwargs, "reduction": "sum"}) / self.wanted[call]
