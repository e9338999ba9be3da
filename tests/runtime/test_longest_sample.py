"""A layer that pads or trims to its micro-batch's longest sample, where the first batch hides that."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import bubblelab as bl
from bubblelab.runtime.batches.cutting import Cutter
from bubblelab.runtime.batches.microbatches import uneven_lengths

pytestmark = pytest.mark.usefixtures("float64")
LEVEL, UNEVEN = [9, 4, 9, 7, 2, 9, 9, 9], [9, 4, 9, 7, 2, 8, 9, 9]  # in pairs, only the third is short
SCHEDULE = bl.schedule("1f1b", 2, 4)


def mask(lengths):
    return torch.arange(9) < torch.tensor(lengths)[:, None]


def tokens(lengths, padding):
    return (5 + torch.arange(72).view(8, 9) % 13).where(mask(lengths), padding)


INPUTS = {
    "lengths": (torch.tensor, 0),
    "a column of lengths": (lambda n: torch.tensor(n)[:, None], 0),
    "shares of the longest": (lambda n: torch.tensor(n) / 9, 0),
    "a list of lengths": (list, "items"),
    "a list of sequences": (lambda n: [torch.ones(each) for each in n], "items"),
    "a mask": (mask, 0),
    "a mask of the padding": (lambda n: ~mask(n), 0),
    "padding on the left": (lambda n: tokens(n, 0).flip(1), 0),
    "time first": (lambda n: tokens(n, 1).T, 1),
    "the last id pads": (lambda n: tokens(n, 20), 0),
    "NumPy": (lambda n: tokens(n, 3).numpy().astype(np.uint16), 0),
    "channels first": (lambda n: (torch.randn(8, 3, 9) * mask(n)[:, None]).bfloat16(), 0),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", INPUTS)
def test_a_short_microbatch_is_found(name):
    make, dims = INPUTS[name]
    first, later = (uneven_lengths(Cutter(4, dims).cut(make(each), None)) for each in (LEVEL, UNEVEN))
    assert {later[way] for way in later if way not in first} == {2}


@pytest.mark.filterwarnings("error")
def test_what_has_no_length_is_passed_over():
    inputs = [torch.full((4,), torch.nan), torch.ones(4, 0), np.array(list("abcd")), [None] * 4]
    assert not uneven_lengths(Cutter(2, [0, 0, 0, "items"]).cut(inputs, None))


class Encoder(nn.Module):
    def __init__(self, total_length):
        super().__init__()
        self.embedding, self.lstm = nn.Embedding(20, 3), nn.LSTM(3, 3, batch_first=True)
        self.total_length = total_length

    def forward(self, x):
        packed = pack_padded_sequence(self.embedding(x), (x > 0).sum(1), True, enforce_sorted=False)
        return pad_packed_sequence(self.lstm(packed)[0], True, total_length=self.total_length)[0].mean(1)


@pytest.mark.parametrize("total_length", [None, pytest.param(9, marks=pytest.mark.slow)])
def test_unpacking_to_the_longest_is_exact_or_stops(total_length):
    model, y = nn.Sequential(Encoder(total_length), nn.Linear(3, 1)), torch.randn(8, 1)
    with bl.Pipeline(model, F.mse_loss, SCHEDULE) as pipeline:
        for call in (
            lambda x: pipeline.backward(x, y).loss,
            lambda x: pipeline.evaluate(x, y).loss,
            lambda x: F.mse_loss(pipeline.predict(x), y).item(),
        ):
            for lengths in LEVEL, UNEVEN, UNEVEN, LEVEL:
                x = tokens(lengths, 0)
                if total_length or lengths is LEVEL:
                    assert call(x) == pytest.approx(F.mse_loss(model(x), y).item(), rel=1e-12)
                else:
                    with pytest.raises(bl.MismatchError, match="total_length"):
                        call(x)


class Truncate(nn.Module):
    """It is exact while every micro-batch has a sample of 6 or more."""

    def forward(self, batch):
        x, lengths = batch
        return x[:, : lengths.clamp(max=6).max()].mean(1)


@pytest.mark.parametrize("width", [3, pytest.param(2**17, marks=pytest.mark.slow)])
def test_a_harmless_difference_in_lengths_does_not_hide_a_later_one(width):
    model, x, y = nn.Sequential(Truncate(), nn.Linear(width, 1)), torch.randn(8, 9, width), torch.randn(8, 1)
    with bl.Pipeline(model, F.mse_loss, SCHEDULE) as pipeline:
        for lengths in UNEVEN, LEVEL:
            inputs = x, torch.tensor(lengths)
            expected = F.mse_loss(model(inputs), y).item()
            assert pipeline.backward(inputs, y).loss == pytest.approx(expected, rel=1e-10)
        with pytest.raises(bl.MismatchError, match="mixes samples"):
            pipeline.backward((x, torch.tensor([9, 4, 5, 3, 2, 8, 9, 9])), y)


def test_layers_that_mask_their_padding_are_not_tried_on_every_batch(tmp_path):
    log, y = tmp_path / "calls", torch.randn(8, 1)

    def loss_fn(output, targets):
        with log.open("a") as file:
            file.write(".")
        return F.mse_loss(output, targets)

    with bl.Pipeline([Encoder(total_length=9), nn.Linear(3, 1)], loss_fn, SCHEDULE) as pipeline:
        pipeline.backward(tokens(UNEVEN, 0), y)
        log.unlink()
        pipeline.backward(tokens(UNEVEN, 0), y)
    assert log.read_text() == "." * SCHEDULE.microbatches


class Trim(nn.Module):
    """Too large for a trial to take every micro-batch, and torch does not see it read the lengths."""

    def forward(self, batch):
        x, lengths = batch
        return x[:, : max(lengths)].mean(1)


@pytest.mark.slow
def test_a_trial_of_only_some_microbatches_takes_the_short_one():
    layers = [Trim(), nn.Linear(2**17, 1)]
    inputs = torch.randn(8, 9, 2**17), UNEVEN
    with pytest.raises(bl.MismatchError, match="On 4 samples.*mixes samples"):
        bl.run_step(layers, inputs, torch.randn(8, 1), F.mse_loss, SCHEDULE, input_dims=(0, "items"))
