"""A Transformers model as a pipeline's layers, with its own loss and its own names."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn

from ..modules import has_hooks
from ..names import Names
from ..split import OwnLoss, SplitModel
from . import trial
from .frame import CONTAINERS, Frame, attributes_of, frame_of
from .inputs import InputRules, fixed_positions
from .layers import Plan, child_name, make_layers
from .survey import CannotCut, find_blocks, survey

CUT_IT_YOURSELF = "Give a list of layers that you have cut yourself, as lesson 9 does."


class Decoder(SplitModel):
    """A model of N blocks has N + 2 layers, which share its weights."""

    def __init__(self, model: Any, uses_labels: bool, per_microbatch: bool) -> None:
        self.pretrained = model
        try:
            self._cut(model, uses_labels)
        except CannotCut as error:
            reason, remedy, *_ = *error.args, CUT_IT_YOURSELF
            message = f"{type(model).__name__} cannot be cut into stages: {reason}. {remedy}"
            raise ValueError(message) from error.__cause__
        self.plan.per_microbatch = per_microbatch

    def require_usable(self, inputs: Any, to_train: bool) -> None:
        for batch in inputs if isinstance(inputs, list | tuple) else [inputs]:  # premade micro-batches
            self.plan.rules.checked(batch)
        if to_train and not any(parameter.requires_grad for parameter in self.pretrained.parameters()):
            raise ValueError(
                "Every parameter of this model is frozen, so nothing would be trained. "
                "PeftModel.from_pretrained needs is_trainable=True."
            )

    def follow_changes(self) -> str:
        """The layers hold the parts themselves, but only a copy of the frame's attributes."""
        model = self.pretrained
        try:
            for frame, module in self._frames():
                _require_plain_forward(module)
                frame.attributes.update(attributes_of(module))
            is_same = all(model.get_submodule(path) is part for path, part in self.parts.items())
        except CannotCut as error:
            return f"The model has changed: {error.args[0]}."
        except AttributeError:
            is_same = False
        if not is_same or _records_routers(model) != self.plan.records_routers:
            return "The model's modules, or its output_router_logits, have changed since it was cut."
        return ""

    def _cut(self, model: Any, uses_labels: bool) -> None:
        _require_supported(model)
        blocks = find_blocks(model)
        self.frame = frame_of(model, blocks)
        for _, module in self._frames():
            _require_plain_forward(module)
        with trial.twin_of(model) as twin:
            self._try(twin, blocks, uses_labels)
        self.layers = make_layers(model, self.plan, self.frame)
        self.parts = {path: part for layer in self.layers for path, part in layer.parts.items()}
        self.names = _names(model, self.plan.holds)

    def _try(self, twin: Any, blocks: str, uses_labels: bool) -> None:
        """Make the plan, and prove it."""
        config = twin.config.get_text_config()
        batches = trial.trial_batches(twin, uses_labels)
        expected = trial.own_outputs(twin, batches)
        frame = frame_of(twin, blocks)
        rules = InputRules(uses_labels, fixed_positions(config))
        self.plan = Plan(blocks, *survey(twin, frame, blocks, batches[0]), rules, _records_routers(twin))
        layers = make_layers(twin, self.plan, frame)
        if trial.first_difference(layers, batches, expected):
            # The survey cannot see into an object, such as the cache that holds a tuned prefix.
            self.plan.everlasting = self.plan.holds[0]
            if name := trial.first_difference(layers, batches, expected):
                raise CannotCut(
                    f"its layers, one after another, do not give the {name} of its own forward",
                    "If something changes with each call, as a quantizer's observers do, switch it off until "
                    "the pipeline is made. A term that a wrapper adds to the loss, as AdaLoRA does, belongs "
                    "to no layer. Otherwise give a list of layers that you have cut yourself.",
                )
        rules.keeps_packed_apart = trial.keeps_packed_apart(layers, batches[0]["input_ids"])
        if uses_labels:
            counted = partial(_real_labels, unused=trial.unused_labels(layers, batches[0]))
            self.plan.has_aux_loss = _has_aux_loss(config, expected[0])
            self.own_loss = OwnLoss(_as_it_is, counted, self.plan.has_aux_loss)

    def _frames(self) -> list[tuple[Frame, nn.Module]]:
        frames = [each for each in self.frame.walk() if isinstance(each, Frame)]
        return [(frame, self.pretrained.get_submodule(frame.path)) for frame in frames]


def _as_it_is(loss: Tensor, labels: Tensor) -> Tensor:
    """The last layer has computed the loss."""
    return loss


def _real_labels(labels: Tensor, unused: int) -> Tensor:
    return (labels[:, unused:] != -100).sum()


def _records_routers(model: Any) -> bool:
    return bool(getattr(model.config.get_text_config(), "output_router_logits", False))


def _has_aux_loss(config: Any, output: Mapping[str, Any]) -> bool:
    coefficient = getattr(config, "router_aux_loss_coef", 1)
    return isinstance(output.get("aux_loss"), Tensor) and coefficient != 0


def _names(model: nn.Module, holds: list[list[str]]) -> Names:
    renamed = {
        f"{number}.{child_name(path)}.{name}": f"{path}.{name}"
        for number, paths in enumerate(holds)
        for path in paths
        for name in model.get_submodule(path).state_dict()
    }
    if left_out := sorted(set(model.state_dict()) - set(renamed.values())):
        raise CannotCut(f"no layer would hold its {left_out[0]}")
    return Names(renamed)


def _require_supported(model: Any) -> None:
    if not (hasattr(model, "can_generate") and model.can_generate()) or model.config.is_encoder_decoder:
        raise CannotCut("it is not a decoder-only language model with its head, or PEFT's wrapper of one")
    attention = model.config.get_text_config()._attn_implementation
    if attention not in ("eager", "sdpa"):
        remedy = "Call model.set_attn_implementation('sdpa')."
        raise CannotCut(f"its attention is {attention}, and only eager and sdpa are tested", remedy)
    if any(parameter.is_meta for parameter in model.parameters()):
        remedy = "Load them first, or give the checkpoint's folder in place of the model."
        raise CannotCut("its weights are on the meta device, where they have no values", remedy)


def _require_plain_forward(module: nn.Module) -> None:
    """Every layer runs this forward again, so it must keep no state. No short trial could show that."""
    name = type(module).__name__
    is_known = type(module).forward.__module__.startswith(("transformers.", "peft."))
    if "forward" in vars(module) or not (is_known or isinstance(module, CONTAINERS)):
        raise CannotCut(f"the forward of its {name} is not Transformers' or PEFT's own")
    if has_hooks(module):
        raise CannotCut(f"its {name} has a hook, which would never run", "Move it to a module inside.")
    for parameter, _ in module.named_parameters(recurse=False):
        raise CannotCut(f"no layer would hold its {parameter}")
