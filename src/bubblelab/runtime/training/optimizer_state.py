"""What an optimizer and its scheduler have learned, by parameter name, so that it suits any split."""

import warnings
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from ...models.names import Names


class Progress(NamedTuple):
    """What decides a run's random numbers from here on."""

    seed: int
    batches: int = 0  # trained on
    updates: int = 0


@dataclass(frozen=True)
class OptimizerState:
    parameters: dict[str, dict[str, Any]]  # such as Adam's moments
    settings: dict[str, dict[str, Any]]  # those of each parameter's group
    metrics: list[float | None] | None  # one for each step of the scheduler, if there is one
    progress: Progress | None = None

    @classmethod
    def join(cls, ranks: Sequence[Self], names: Names) -> Self:
        parameters = [item for rank in ranks for item in rank.parameters.items()]
        parameters.sort(key=lambda item: names.layer_number(item[0]))
        settings = {name: group for rank in ranks for name, group in rank.settings.items()}
        return replace(ranks[0], parameters=dict(parameters), settings=settings)

    def to_dict(self) -> OrderedDict[str, dict]:
        """Its keys are parameters' names alone. As in a module's state_dict, the rest is in `_metadata`,
        which torch.save keeps. Each entry has it too, so that `dict(state)` loses nothing."""
        progress = self.progress and list(self.progress)
        metadata = {"settings": self.settings, "losses": self.metrics, "progress": progress}
        state: OrderedDict = OrderedDict((name, OrderedDict(own)) for name, own in self.parameters.items())
        for each in (state, *state.values()):
            vars(each)["_metadata"] = metadata
        return state

    @classmethod
    def from_dict(cls, state: Mapping[str, dict]) -> Self:
        if not isinstance(state, Mapping) or not all(isinstance(value, Mapping) for value in state.values()):
            raise ValueError(
                "load_optimizer_state takes what optimizer_state returned: a state for each parameter's "
                "name. A torch optimizer's state_dict has no names; from that optimizer, give "
                "{name: optimizer.state[p] for name, p in model.named_parameters()}."
            )
        found = [getattr(each, "_metadata", None) for each in (state, *state.values())]
        metadata: dict[str, Any] = next(filter(None, found), {})
        progress = metadata.get("progress")
        parameters = {name: dict(own) for name, own in state.items()}
        return cls(
            parameters, metadata.get("settings", {}), metadata.get("losses"), progress and Progress(*progress)
        )

    def renamed(self, new_name: Callable[[str], str]) -> Self:
        parameters, settings = (
            {new_name(name): own for name, own in each.items()} for each in (self.parameters, self.settings)
        )
        return replace(self, parameters=parameters, settings=settings)

    def require_some_of(self, trained: Collection[str]) -> None:
        saved = list(self.parameters or self.settings)
        if saved and not any(name in trained for name in saved):
            raise ValueError(
                f"No name in this optimizer state matches a parameter that is trained: it has {saved[:3]}, "
                f"and the pipeline has {list(trained)[:3]}."
            )

    def warn_of_gaps(self, trained: Collection[str], has_scheduler: bool) -> None:
        saved = self.parameters | self.settings
        if unknown := [name for name in saved if name not in trained]:
            _warn(f"The optimizer state of {unknown[:3]} matches no trained parameter, and is left out.")
        if missing := [name for name in trained if self.settings and name not in saved]:
            _warn(f"The optimizer state has nothing for {missing[:3]}, which start afresh.")
        if has_scheduler and self.metrics is None:
            _warn("This optimizer state has no scheduler's, so the scheduler starts from its beginning.")
        if self.metrics is not None and not has_scheduler:
            _warn("This optimizer state was saved with a scheduler; with none, the rate stays where it was.")


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=4)
