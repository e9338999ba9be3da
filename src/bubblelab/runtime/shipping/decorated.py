"""Pickle wrappers, such as a cell's decorated function: send what they wrap, and wrap it again.

Left alone, these would be sent by a name that no worker knows, or refused for a lock or a cache inside them.
"""

import functools
import gc
import sys
import threading
import typing
from collections.abc import Callable
from operator import call
from types import FunctionType, MappingProxyType
from typing import Any

import numpy as np
from torch import nn

from .places import cells_of
from .users_code import home_of, is_users

CACHED = type(functools.cache(len))
DISPATCHER = functools.singledispatch(len).__code__  # type: ignore[attr-defined]


def recipe(obj: Any) -> tuple | None:
    """How to make `obj` again, in the form of `__reduce__`; None if it is not one of these."""
    if isinstance(obj, CACHED) and not is_importable(obj):
        settings = obj.cache_parameters()
        return _cached, (obj.__wrapped__, settings["maxsize"], settings["typed"]), vars(obj)
    if isinstance(obj, functools.cached_property):
        return functools.cached_property, (obj.func,), {"attrname": obj.attrname}
    if is_dispatcher(obj) and (is_users(obj.__module__) or not is_importable(obj)):
        return functools.singledispatch, (obj.__wrapped__,), dict(obj.registry), None, None, _register
    if is_compiled(obj):  # `self` is what compiled it
        return call, (cells_of(obj)["self"].cell_contents, obj.__wrapped__)
    if isinstance(obj, MappingProxyType):  # cloudpickle would copy the dict behind it, which may change
        return _read_only, tuple(gc.get_referents(obj))
    if type(obj) is threading.local:
        return threading.local, (), vars(obj)
    if isinstance(obj, np.vectorize):
        return object.__new__, (type(obj),), vars(obj) | {"_ufunc": {}}
    if isinstance(obj, typing.NewType) and not is_importable(obj):
        return typing.NewType, (obj.__name__, obj.__supertype__), vars(obj)
    if nn.parameter.is_lazy(obj):  # its own way would lose the dtype
        return type(obj), (obj.requires_grad, obj.device, obj.dtype)
    if isinstance(obj, type) and obj.__name__ == "SDPBackend" and obj.__module__ == "torch.nn.attention":
        return getattr, (sys.modules[obj.__module__], obj.__name__)  # its __qualname__ is another
    if type(obj).__name__ == "CompileableContextVar":  # Transformers' hooks must reach the worker's own
        return getattr, (sys.modules[type(obj).__module__], "_active_collector")
    if isinstance(obj, nn.Module) and getattr(type(obj), "_can_record_outputs", None):
        return _new_transformers_model, (type(obj),), obj.__getstate__()
    return None


def is_dispatcher(obj: object) -> bool:
    return isinstance(obj, FunctionType) and obj.__code__ is DISPATCHER


def is_compiled(obj: Any) -> bool:
    """Has `torch.compile` made this of a function that a worker cannot import?"""
    is_wrapper = isinstance(obj, FunctionType) and home_of(obj) == "torch._dynamo.eval_frame"
    return is_wrapper and hasattr(obj, "__wrapped__") and "self" in cells_of(obj) and not is_importable(obj)


def is_importable(obj: Any) -> bool:
    """Can a worker find this very object by its name?"""
    found = sys.modules.get(getattr(obj, "__module__", ""))
    for name in getattr(obj, "__qualname__", "").split("."):
        found = getattr(found, name, None)
    return found is obj and obj.__module__ != "__main__"


def _cached(function: Callable, maxsize: int | None, typed: bool) -> Callable:
    return functools.lru_cache(maxsize, typed)(function)


def _new_transformers_model(kind: Any) -> nn.Module:
    """Its __init__ would have said what it can record, such as hidden states or its routers' logits."""
    from transformers.utils import output_capturing

    output_capturing._CAN_RECORD_REGISTRY.setdefault(str(kind), kind._can_record_outputs)
    return kind.__new__(kind)


def _read_only(mapping: Any) -> MappingProxyType:
    return MappingProxyType(mapping)


def _register(dispatcher: Any, registry: dict[type, Callable]) -> None:
    for kind, function in registry.items():
        dispatcher.register(kind, function)
