"""What a loss function counts in one micro-batch. One of these counts may be what it divides by.

>>> output, targets = torch.ones(3, requires_grad=True), torch.tensor([5, 0, 7])
>>> with CountingMode(output, targets) as mode:
...     masked_mean = (output * (targets > 0)).sum() / (targets > 0).sum()
>>> list(mode.counts.values())
[2.0]
"""

import math
import zlib
from collections.abc import Mapping
from functools import cached_property
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..shipping.containers import flatten, is_array, map_tensors

# Functions whose result's size is a count, each with the place of the argument that decides it.
SELECTIONS = {"__getitem__": 1, "masked_select": 1, "index_select": 1, "nonzero": 0, "unique": 0}
CHOICES = ("__getitem__", "__eq__", "eq")  # a whole number given to these picks a column, a class or a task
DIVISIONS = ("div", "div_", "__truediv__", "__itruediv__")
MEAN_CROSS_ENTROPY = "mean cross-entropy"
TOTAL = "total of"
BRANCH = "branch"
# These are linear on each side of a kink, so what they do to a batch's mean may show only late in training.
KINKS = {"abs", "where", "clamp", "clamp_min", "clamp_max", "clip", "max", "min", "maximum", "minimum"}
KINKS |= {"relu", "relu6", "leaky_relu", "hardtanh", "l1_loss", "smooth_l1_loss", "huber_loss"}
NUDGE = 1e-6  # over which a slope is taken
READS = ("item", "tolist", "numpy", "__bool__", "__int__", "__index__", "__float__")  # of values, by Python


class Name(NamedTuple):
    """A count goes by how it is computed, so it has one name in every micro-batch that computes it."""

    function: str
    recipe: int = 0  # a checksum of the torch functions that led to it
    repeat: int = 0  # among counts with the same recipe
    late_in: str = ""  # the stage or the loss, if it was noted in the real step


Counts = dict[Name, float]
CALLS = Name("calls")


class Origin(NamedTuple):
    tensor: Tensor  # kept alive, so that no other takes its id
    recipe: int
    from_output: bool
    is_pooled: bool = False  # it comes from a sum or a mean, which may be over samples


class CountingMode(TorchFunctionMode):
    """Inside it, each single number that torch computes without a gradient is noted.

    So are the size of each selection, the sum of what Python reads, and what each cross-entropy divides by.
    """

    def __init__(self, output: Any = None, targets: Any = None, skips_cross_entropy: bool = False) -> None:
        super().__init__()
        self.counts: Counts = {}
        self.needs_output = False  # some count depends on the model's output
        self.is_read = False  # Python has read a number that comes from the output
        self.choices: Counts = {}  # what the output has decided: a kink's side, or what Python did next
        self.skips_cross_entropy = skips_cross_entropy
        self.targets = targets
        self.padding: int | None = None  # what a cross-entropy of the very targets ignores
        self.sizes: Counts = {}  # what its plain means divide by, and how many numbers meet each kink
        self.calls: set[str] = set()  # the functions that it uses, each with its reduction
        self.origins: dict[int, Origin] = {}
        for is_output, value in ((True, output), (False, targets)):
            for number, tensor in enumerate(flatten(value)[1]):
                self.origins[id(tensor)] = Origin(tensor, 2 * number + is_output + 1, is_output)

    @cached_property
    def branch(self) -> Counts:
        """After the block: a count of 1, whose name tells this way through the loss from another task's."""
        return {Name(BRANCH, zlib.crc32(str(sorted(self.calls)).encode())): 1}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        self.calls.add(f"{name} {kwargs.get('reduction')}")
        self.is_read |= name in READS and self._from_output(args)
        if self.is_read:  # an `if` may add a term with functions that the loss uses anyway
            self.choices[CALLS] = self.choices.get(CALLS, 0) + 1
        if name in READS and not (args[0].requires_grad or args[0].is_complex()):
            self._note(name, args, float(args[0].sum()), inputs=args)
        if is_cross_entropy(func, args):
            weights = token_weights(args, kwargs)
            name = MEAN_CROSS_ENTROPY if kwargs["reduction"] == "mean" else name
            self._note(name, args, float(weights.sum()), inputs=args[1])
            if kwargs["weight"] is None and self._is_all_of_the_targets(args[1]):
                self.padding = kwargs["ignore_index"]
            if self.skips_cross_entropy:  # the dear part of most losses, and its value is not needed
                unreduced = kwargs["reduction"] == "none"
                ones = (weights if unreduced else weights.new_ones(())).to(args[0].dtype).requires_grad_() + 0
                self._note_origin(ones, name, args)
                return ones
        if (kink := name.removesuffix("_")) in KINKS:
            self._note_slopes(kink, func, args, kwargs)
        result = func(*args, **kwargs)
        made = args[0] if name == "__setitem__" else result
        if isinstance(result, Tensor):
            if result.dim() == 0 and not result.requires_grad and not result.is_complex():
                self._note(name, args, float(result), inputs=args)
            elif name in SELECTIONS and (chooser := _tensors_in(args[SELECTIONS[name] :])):
                self._note(name, args, result.numel(), inputs=chooser)
            elif result.dim() == 0 and (size := _divided_by(name, args, kwargs)):
                self.sizes[Name(name, self._recipe(name, args), len(self.sizes))] = size
                if name in DIVISIONS and any(each.function in READS for each in self.counts):
                    self._note(name, (), size, inputs=())  # Python may have worked it out from those
            if self.is_read and name not in KINKS:
                floats = [each for each in args if isinstance(each, float)]
                if number := _divided_by(name, args, kwargs) or sum(floats):
                    self.choices[Name(name, 0, len(self.choices))] = number
        for tensor in _tensors_in(made) if self.origins else ():
            self._note_origin(tensor, name, args)
        return result

    def _note_slopes(self, name: str, func: Any, args: tuple, kwargs: Mapping[str, Any]) -> None:
        """Micro-batches that lie on one straight piece of a function have the same slope there."""
        if name in ("max", "min", "where") and len(_tensors_in(args)) == 1:  # it picks among its numbers
            return
        for given in (each.tensor for each in self._origins_of(args) if each.is_pooled):
            if given.is_floating_point():
                here, beside = (_with_one_moved(func, args, kwargs, given, by) for by in (0, NUDGE))
                slopes = ((beside - here) / NUDGE).nan_to_num().round(decimals=2).flatten().cpu()
                # One positive count, in which each slope weighs by its place, so that a swap shows too.
                self.choices[Name(name, 0, len(self.choices))] = float((2 + slopes).cumsum(0).sum())
                if given.requires_grad and torch.is_grad_enabled():
                    self.sizes[Name(name)] = self.sizes.get(Name(name), 0) + given.numel()

    def _note_origin(self, tensor: Tensor, function: str, args: tuple) -> None:
        origins = self._origins_of(args)
        from_output = any(each.from_output for each in origins)
        pools = function in ("sum", "mean") or tensor.dim() == 0
        is_pooled = from_output and (pools or any(each.is_pooled for each in origins))
        self.origins[id(tensor)] = Origin(tensor, self._recipe(function, args), from_output, is_pooled)

    def _note(self, function: str, args: tuple, value: float, inputs: Any) -> None:
        name = Name(function, self._recipe(function, args))
        while name in self.counts:
            name = name._replace(repeat=name.repeat + 1)
        self.counts[name] = value
        self.needs_output |= self._from_output(inputs)

    def _recipe(self, function: str, args: tuple) -> int:
        known = [each.recipe for each in self._origins_of(args)]
        picked = [each for each in _items_in(args) if isinstance(each, int)] if function in CHOICES else []
        return zlib.crc32(f"{function} {known} {picked}".encode())

    def _is_all_of_the_targets(self, tensor: Tensor) -> bool:
        targets = self.targets
        is_view = isinstance(targets, Tensor) and (tensor is targets or tensor._base is targets)
        return is_view and tensor.numel() == targets.numel() and targets._version == 0

    def _from_output(self, inputs: Any) -> bool:
        return any(each.from_output for each in self._origins_of(inputs))

    def _origins_of(self, inputs: Any) -> list[Origin]:
        return [self.origins[id(each)] for each in _tensors_in(inputs) if id(each) in self.origins]


def is_cross_entropy(func: object, args: tuple) -> bool:
    """With class numbers for targets. With probabilities it is a plain mean."""
    return func in (F.cross_entropy, F.nll_loss) and not args[1].is_floating_point()


def token_weights(args: tuple, kwargs: Mapping[str, Any]) -> Tensor:
    """What each target adds to the divisor of a cross-entropy with these arguments."""
    targets = args[1]
    real = targets != kwargs["ignore_index"]
    if kwargs["weight"] is None:
        return real
    return kwargs["weight"].detach().to(torch.float64)[(targets * real).long()] * real


def totals(value: object, name: str) -> Counts:
    """The sum of each tensor or list of whole numbers in a loss's arguments.

    These may be lengths or a mask that the loss counts in plain Python, where torch does not see it.
    """
    _, found = flatten(value, lambda each: isinstance(each, Tensor) or _is_whole_numbers(each))
    tensors = [torch.as_tensor(each) for each in found]
    whole = [each for each in tensors if not (each.is_floating_point() or each.is_complex())]
    return {Name(f"{TOTAL} {name}", number): float(each.sum()) for number, each in enumerate(whole)}


def totals_in_targets(targets: object) -> Counts:
    """Nor does torch see a count in a NumPy mask, or the `len` of a sample's tensor, such as its boxes."""
    _, found = flatten(targets, is_array)
    masks = [each for each in found if isinstance(each, np.ndarray) and each.dtype.kind == "f"]
    values = [sum(math.prod(each.shape) for each in found)]
    values += [count(mask) for mask in masks for count in (np.sum, np.count_nonzero)]
    unseen = {Name(f"{TOTAL} sizes and masks", n): float(value) for n, value in enumerate(values)}
    return totals(targets, "targets") | unseen


def _is_whole_numbers(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "bi"
    return type(value) is list and bool(value) and all(type(each) is int for each in value)


def _with_one_moved(func: Any, args: tuple, kwargs: Mapping[str, Any], moved: Tensor, by: float) -> Tensor:
    """The function's result in float64. It gets copies, since it may work in place."""

    def copy(tensor: Tensor) -> Tensor:
        return tensor.detach().double() + by * (tensor is moved) if tensor.is_floating_point() else tensor

    args, kwargs = map_tensors(copy, (args, kwargs))
    return func(*args, **kwargs)


def _divided_by(function: str, args: tuple, kwargs: Mapping[str, Any]) -> float | None:
    if function == "mean" or kwargs.get("reduction") == "mean":
        return args[0].numel()
    return float(args[1]) if function in DIVISIONS and isinstance(args[1], Real) else None


def _items_in(value: Any) -> list[Any]:
    if not isinstance(value, tuple | list):
        return [value]
    return [item for each in value for item in _items_in(each)]


def _tensors_in(value: Any) -> list[Tensor]:
    return [each for each in _items_in(value) if isinstance(each, Tensor)]
