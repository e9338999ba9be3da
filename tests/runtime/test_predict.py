"""Outputs come back whole, in the order of the samples."""

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from helpers import mlp, sized
from torch import Tensor, nn

import bubblelab as bl
from bubblelab.runtime.batches.outputs import find_dims, join

pytestmark = pytest.mark.usefixtures("float64")


class Pair(NamedTuple):
    first: Tensor
    second: object


@dataclass(frozen=True)
class Box:
    scores: Tensor


class Structured(nn.Module):
    def forward(self, x):
        return {"samples last": x.T, "pair": Pair(x.flatten(), torch.ones(2)), "rows": list(x), "count": 3}


def test_any_number_of_samples_in_any_structure_in_eval_mode():
    torch.manual_seed(0)
    model = nn.Sequential(*mlp(2, width=2), nn.Dropout(), Structured())
    with bl.Pipeline(model, F.mse_loss, sized("zb_v", 2, 2), target_dims=(0, 1)) as pipeline:
        for samples in (4, 1, 7):  # with 4, a micro-batch's output is square
            x = torch.randn(samples, 2)
            found = pipeline.predict(x)
            torch.testing.assert_close(found, without_dropout(model)(x))
            assert isinstance(found["pair"], Pair) and not found["samples last"].requires_grad
        with pytest.raises(ValueError, match="at least one sample"):
            pipeline.predict(x[:0])


def without_dropout(model):
    return nn.Sequential(*(layer for layer in model if not isinstance(layer, nn.Dropout)))


def test_premade_microbatches_give_a_list():
    pieces = [torch.ones(2, 3), torch.ones(1, 4), -torch.ones(3, 5)]
    options = {"premade": True, "reduction": "sum", "replicas": 2}
    with bl.Pipeline([nn.Tanh()], F.mse_loss, sized("gpipe", 1, 2), **options) as pipeline:
        torch.testing.assert_close(pipeline.predict(pieces), [piece.tanh() for piece in pieces])


def test_a_layer_that_mixes_samples_is_told_of():
    pipeline = bl.Pipeline([nn.Softmax(0)], F.mse_loss, sized("gpipe", 1, 2))
    with pipeline, pytest.raises(bl.MismatchError, match="the output differs"):
        pipeline.predict(torch.ones(4, 3))


def joined(layer):
    x = torch.arange(12.0).view(4, 3)
    return join([layer(x[:2]), layer(x[2:])], find_dims(layer(x[:2]), layer(x))), layer(x)


def test_objects_arrays_and_lists_of_words_are_joined():
    found, wanted = joined(lambda x: (Box(x), x.numpy(), [str(row) for row in x], None))
    assert torch.equal(found[0].scores, wanted[0].scores)
    assert (found[1] == wanted[1]).all()
    assert found[2:] == wanted[2:]


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        (lambda x: (x, x.mean()), r"output\[1\]: it differs"),
        (lambda x: {"pairs": x @ x.T}, r"output\['pairs'\]: its shape is \[2, 2\]"),
        (lambda x: {str(x[0]): x}, "for some samples"),
        (lambda x: x[:, : 1 + int(x[0, 0] > 0)], "gave the shapes"),
    ],
)
def test_what_cannot_be_joined_is_named(layer, words):
    with pytest.raises(ValueError, match=words):
        joined(layer)


class Squeeze(nn.Module):
    def forward(self, x):
        return x.squeeze()


@pytest.mark.parametrize("width", [3, 1])
def test_an_output_that_loses_a_dimension_is_not_joined_as_an_earlier_one_was(width):
    x = torch.randn(4, width)
    with bl.Pipeline([Squeeze()], F.mse_loss, sized("gpipe", 1, 2)) as pipeline:
        torch.testing.assert_close(pipeline.predict(x), x.squeeze())
        for samples in (2, 3):  # both micro-batches have one sample, or only the last
            with pytest.raises(ValueError, match=r"squeeze\(\)"):
                pipeline.predict(x[:samples])


class ToNumpy(nn.Module):
    def forward(self, x):
        return x.numpy()


def test_a_layer_that_works_only_without_gradients_can_predict():
    model, x = nn.Sequential(nn.Linear(3, 3), ToNumpy()), torch.randn(4, 3)
    with bl.Pipeline(model, F.mse_loss, sized("gpipe", 1, 2)) as pipeline, torch.no_grad():
        torch.testing.assert_close(pipeline.predict(x), model(x))


@pytest.mark.parametrize("frozen", [False, True])
def test_an_output_with_slots_comes_back_whole(frozen):
    @dataclasses.dataclass(slots=True, frozen=frozen)
    class Output:
        rows: torch.Tensor

    class Last(torch.nn.Module):
        def forward(self, x):
            return Output(2 * x)

    x = torch.randn(4, 5)
    with bl.Pipeline([torch.nn.Identity(), Last()], lambda out, y: 0, bl.schedule("1f1b", 2, 2)) as pipeline:
        output = pipeline.predict(x)
    assert type(output) is Output and torch.equal(output.rows, 2 * x)
