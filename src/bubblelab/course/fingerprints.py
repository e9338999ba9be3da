"""Tell whether an answer has changed since it was checked, even in another kernel.

A fingerprint depends on what the code does, and not on its cell, its line numbers, its comments or its
docstrings. Each global name has its own, because after a restart only some of the names may be defined again.
"""

import ast
import dis
import sys
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import is_dataclass
from functools import cached_property, partial
from numbers import Number
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType

import numpy as np
from torch import Tensor

from ..locations import PACKAGE
from .digests import digest
from .statements import globals_read

Namespace = Mapping[str, object]  # the notebook's global names
LIBRARIES = (sys.prefix, sys.base_prefix, str(PACKAGE))
# Python fills these in for a class, some of them only when they are first needed.
BOOKKEEPING = {"__doc__", "__firstlineno__", "__slotnames__", "__annotations__", "__annotations_cache__"}
DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef)


def fingerprints(answer: object, namespace: Namespace) -> dict[str, str]:
    """Of the answer, under the name that the notebook has for it, and of all that it uses at any depth.

    >>> names = {}
    >>> exec("LIMIT = 3; other = 4; half = lambda: LIMIT / 2; answer = lambda: half()", names)
    >>> sorted(fingerprints(names["answer"], names))
    ['LIMIT', 'answer', 'half']
    """
    defined = names_used(answer, namespace) & namespace.keys()
    return {name: fingerprint(name, namespace) for name in sorted(defined)}


def names_used(answer: object, namespace: Namespace) -> set[str]:
    """The answer's own global name, and those that it reads at any depth, whether or not they are defined."""
    reader = _Reader(namespace)
    reader.describe(answer)
    reader.uses |= {name for name, value in namespace.items() if value is answer and name[:1] != "_"}
    read: set[str] = set()
    while left := (reader.uses & namespace.keys()) - read:
        read |= left
        for name in left:
            reader.describe(namespace[name])
    return reader.uses


def fingerprint(name: str, namespace: Namespace) -> str:
    return _Reader(namespace).fingerprint(namespace[name])


def first_fingerprint(name: str, namespace: Namespace) -> str:
    """As the first releases stored it, when a docstring counted as code."""
    return _FirstReader(namespace).fingerprint(namespace[name])


class _Reader:
    """Describes values as text that holds no address, and notes the global names that they use."""

    def __init__(self, namespace: Namespace) -> None:
        self.namespace = namespace
        self.uses: set[str] = set()
        self.inside: set[int] = set()  # a value may contain itself

    def fingerprint(self, value: object) -> str:
        return digest(self.describe(value).encode(errors="replace"))

    def describe(self, value: object) -> str:
        if value is None or isinstance(value, str | bytes | Number | range):
            return repr(value)
        if id(value) in self.inside:
            return "..."
        self.inside.add(id(value))
        parts = [self.describe(part) for part in self._parts(value)]
        self.inside.remove(id(value))
        if isinstance(value, set | frozenset):
            parts.sort()  # their order differs from one process to the next
        return f"{type(value).__name__}({', '.join(parts)})"

    def _parts(self, value: object) -> list[object]:
        match value:
            case list() | tuple() | set() | frozenset():
                return list(value)
            case dict():
                return list(value.items())
            case Tensor() | np.ndarray():
                return [str(value.dtype), value.tolist()]
            case CodeType():
                return [*self._body(value), (value.co_argcount, value.co_kwonlyargcount, value.co_varnames)]
            case FunctionType() if value.__globals__ is self.namespace:
                self.uses |= globals_read(value.__code__)
                return [value.__code__, value.__defaults__, value.__kwdefaults__, _enclosed(value)]
            case type() if value.__module__ == "__main__":
                return [value.__bases__, [item for item in vars(value).items() if item[0] not in BOOKKEEPING]]
            case ModuleType():
                return [value.__name__, self._own_file(value.__name__)]
            case FunctionType() | type() if not hasattr(value, "__wrapped__"):
                return [value.__qualname__, self._own_file(value.__module__)]
            case MethodType():
                return [value.__func__, value.__self__]
            case partial():
                return [value.func, value.args, value.keywords]
            case property():
                return [value.fget, value.fset]
            case cached_property():
                return [value.func]
        if type(value).__module__ == "__main__" or is_dataclass(value):
            return [type(value), getattr(value, "__dict__", None)]
        return [getattr(value, "__wrapped__", None)]  # what a decorator was put on

    def _own_file(self, module: str) -> str:
        """For a helper that the learner keeps in a file of their own. Libraries count as unchanging."""
        file = getattr(sys.modules.get(module), "__file__", None)
        if not file or file.startswith(LIBRARIES) or "site-packages" in file or not Path(file).is_file():
            return ""
        return digest(self._text(Path(file).read_bytes()))

    def _body(self, code: CodeType) -> list[object]:
        """Its instructions. A docstring moves constants and jumps, so their positions are left out."""
        steps: list[dis.Instruction] = []
        for step in dis.get_instructions(code):
            if step.opname == "STORE_NAME" and step.argval in BOOKKEEPING:
                steps.pop()  # which loaded the value
            elif step.opname not in ("NOP", "EXTENDED_ARG"):
                steps.append(step)
        number_of = partial(bisect_left, [step.offset for step in steps])
        body: list[object] = []
        for step in steps:
            if step.opcode in dis.hasconst:
                body.append((step.opname, code.co_consts[step.arg or 0]))
            elif step.opcode in dis.hasjrel:
                body.append((step.opname, number_of(step.argval)))
            else:
                body.append((step.opname, step.argrepr or step.arg))
        for block in dis.Bytecode(code).exception_entries:  # type: ignore[attr-defined]
            body.append([number_of(offset) for offset in (block.start, block.end, block.target)])
        return body

    def _text(self, source: bytes) -> bytes:
        """Without comments and docstrings."""
        try:
            tree = ast.parse(source)
        except (SyntaxError, ValueError):
            return source
        for node in ast.walk(tree):
            if isinstance(node, DOCUMENTED) and ast.get_docstring(node) is not None:
                del node.body[0]
        return ast.dump(tree).encode()


class _FirstReader(_Reader):
    def _body(self, code: CodeType) -> list[object]:
        return [code.co_code, code.co_exceptiontable, code.co_consts, code.co_names]

    def _text(self, source: bytes) -> bytes:
        return source


def _enclosed(function: FunctionType) -> list[object]:
    values = []
    for cell in function.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:  # the enclosing function never assigned it
            values.append(None)
    return values
