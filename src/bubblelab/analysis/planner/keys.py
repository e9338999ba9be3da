"""The keys of a config.json, read with checks and with Transformers' defaults."""

from collections.abc import Mapping
from typing import Any

from ...arguments import require_count

OTHER_NAMES = {
    "num_hidden_layers": ("n_layer",),
    "hidden_size": ("n_embd", "n_embed"),
    "num_attention_heads": ("n_head",),
    "max_position_embeddings": ("n_positions",),
    "num_experts": ("num_local_experts", "n_routed_experts"),
}


class Keys:
    """As in Transformers, an absent key takes the family's default.

    A null size follows from the others, and a null flag is false.
    """

    def __init__(self, config: Mapping[str, Any], defaults: Mapping[str, int], name: str) -> None:
        self.config = config
        self.defaults = defaults
        self.name = name
        self.assumed: dict[str, int] = {}  # the sizes that came from the defaults

    def size(self, key: str, derived: int | None = None) -> int:
        """`derived` is what the other sizes imply for this one, if they do."""
        spellings = (key, *OTHER_NAMES.get(key, ()))
        given = {each: self._count(each) for each in spellings if self.config.get(each) is not None}
        if len(set(given.values())) > 1:
            both = " and ".join(f"{spelling}={size}" for spelling, size in given.items())
            raise ValueError(f"{self.name} has {both}, which name the same size. Remove one.")
        if given:
            return given.popitem()[1]
        size = derived if key in self.config else self.defaults.get(key, derived)
        if size is None:
            raise ValueError(f"{self.name} has no {key}.")
        if key not in self.config:
            self.assumed[key] = size
        return size

    def amount(self, key: str) -> int:
        """A size that may be 0, as a null one is."""
        return 0 if key in self.config and self.config[key] in (0, None) else self.size(key)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.config.get(key, default)
        if not isinstance(value, int | None):
            raise ValueError(f"{key} in {self.name} must be true or false; got {value!r}.")
        return bool(value)

    def _count(self, key: str) -> int:
        value = self.config[key]
        whole = int(value) if isinstance(value, float) and value.is_integer() else value
        return require_count(f"{key} in {self.name}", whole)
