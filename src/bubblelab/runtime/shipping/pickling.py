"""Turn functions, layers and results into bytes for another process of the same run, or for its snapshot."""

import io
import marshal
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FunctionType
from typing import Any, NoReturn

import cloudpickle
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized
from tqdm import tqdm

from ..host.devices import device
from .classes import sparing_the_original
from .decorated import recipe
from .users_code import home_of, is_users


class StaysHere:
    """What is not sent with an object that holds it, as a trainer holds its pipeline."""


class LeftBehind:
    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"A Pipeline or a progress bar stays in your own process, so a worker cannot use its {name}. "
            "Use it in your loop."
        )


UNSENT = (StaysHere, tqdm)


class Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, protocol: int | None = None) -> None:
        super().__init__(file, protocol)
        self.cells: dict[int, Any] = {}  # those that the functions' copies get, by their originals' ids

    def reducer_override(self, obj: Any) -> Any:
        # Every step sends many of these, and each question below takes time.
        if isinstance(obj, tuple | range) or _is_ours(obj):
            return NotImplemented
        if isinstance(obj, UNSENT):
            return LeftBehind, ()
        if type(obj) is Tensor and obj.is_cuda:  # a parameter's values come here too
            return _on_own_device, (obj.detach().cpu(), obj.device, obj.requires_grad, vars(obj))
        if isinstance(obj, CodeType):  # cloudpickle would drop the file name, which error reports need
            return marshal.loads, (marshal.dumps(obj),)
        # These refuse pickling because their class is made at run time, which is no obstacle to cloudpickle.
        if isinstance(obj, nn.Module) and is_parametrized(obj):
            return object.__new__, (type(obj),), obj.__dict__
        if isinstance(obj, FunctionType) and _has_anothers_name(obj):
            return self._dynamic_function_reduce(obj)
        reduced = recipe(obj) or super().reducer_override(obj)
        return sparing_the_original(obj, reduced) if isinstance(obj, type) else reduced

    def _function_getnewargs(self, function: FunctionType) -> tuple:
        """Functions that share a `nonlocal` variable must still share it. cloudpickle gives each its own."""
        *arguments, empty_cells = super()._function_getnewargs(function)
        pairs = zip(function.__closure__ or (), empty_cells or ())
        return *arguments, tuple(self.cells.setdefault(id(cell), empty) for cell, empty in pairs) or None


def _on_own_device(values: Tensor, origin: torch.device, requires_grad: bool, attributes: dict) -> Tensor:
    """A rank may have another GPU than the sender's, or none."""
    tensor = values.to(device() if dist.is_initialized() else origin).requires_grad_(requires_grad)
    vars(tensor).update(attributes)
    return tensor


def _is_ours(obj: Any) -> bool:
    """Is this a class or a function of the runtime's own, which can go by its name?"""
    is_code = type(obj) in (type, FunctionType)
    return is_code and str(obj.__module__).startswith("bubblelab.runtime.") and "<" not in obj.__qualname__


def _has_anothers_name(function: FunctionType) -> bool:
    """A patch under functools.wraps. Sent by name, it would arrive as the function that it replaces."""
    home = home_of(function)
    if home == function.__module__ or not is_users(home):
        return False
    return home == "__main__" or not is_users(function.__module__)


def dumps(value: object) -> bytes:
    """cloudpickle sends what a cell defined by value, so workers always get the newest definition."""
    file = io.BytesIO()
    Pickler(file).dump(value)
    return file.getvalue()


def pickled(value: object, what: str) -> bytes:
    with pickling_errors(what):
        return dumps(value)


@contextmanager
def pickling_errors(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ValueError(
            f"{what} cannot be sent to another process ({error}); "
            "look for a file, lock, generator, widget or TorchScript code among the "
            "things that it uses. A method, or a lambda that names `self`, uses all of it."
        ) from None
