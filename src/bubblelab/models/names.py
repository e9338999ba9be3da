"""What a model calls its weights, and which of its layers holds each.

>>> names = Names({"1.block.weight": "transformer.h.0.weight"})
>>> names.own("1.block.weight"), names.layer_number("transformer.h.0.weight")
('transformer.h.0.weight', 1)
>>> Names().own("3.bias"), Names().layer_number("3.bias")
('3.bias', 3)
>>> LayerNames(["body", "head"]).own("1.bias"), LayerNames(["body", "head"]).layer_number("head.bias")
('head.bias', 1)
"""

from collections.abc import Mapping, Sequence


class Names:
    """`renamed` leads from a name in nn.Sequential(*layers) to the model's. A list of layers needs none."""

    def __init__(self, renamed: Mapping[str, str] | None = None) -> None:
        self._own = dict(renamed or {})
        self._numbered: dict[str, list[str]] = {}
        for numbered, own in self._own.items():
            self._numbered.setdefault(own, []).append(numbered)

    def own(self, numbered: str) -> str:
        return self._own.get(numbered, numbered)

    def all_numbered(self, own: str) -> list[str]:
        """More than one, if several layers hold the same module."""
        return self._numbered.get(own, [own])

    def layer_number(self, own: str) -> int:
        return int(self.all_numbered(own)[-1].split(".")[0])


class LayerNames(Names):
    """Those of an nn.Sequential whose layers have names."""

    def __init__(self, layers: Sequence[str]) -> None:
        self._layers = {str(number): name for number, name in enumerate(layers)}
        self._numbers = {name: number for number, name in self._layers.items()}

    def own(self, numbered: str) -> str:
        return _with_first_part_from(self._layers, numbered)

    def all_numbered(self, own: str) -> list[str]:
        return [_with_first_part_from(self._numbers, own)]


def _with_first_part_from(table: Mapping[str, str], name: str) -> str:
    first, dot, rest = name.partition(".")
    return table.get(first, first) + dot + rest
