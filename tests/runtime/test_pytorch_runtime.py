"""Our schedules on PyTorch's runtime. A PyTorch that changes the private names fails here first."""

import copy
import random
from functools import partial

import pytest
import torch
from helpers import NAMES, assert_close, mlp, one_process, random_schedule, sized
from torch import nn
from torch.distributed.pipelining import PipelineStage
from torch.nn.functional import mse_loss

import bubblelab as bl
from bubblelab.course.checking.guard import NotAllowed, guarded
from bubblelab.runtime.check.equal_weights import CheckedLoss


def assert_same_on_pytorch(schedules):
    """Two steps of each schedule, all in one launch."""
    cases = [(s, mlp(s.virtual_stages), *torch.randn(2, 2 * s.microbatches, 5)) for s in schedules]

    def gradients(rank, schedule, layers, x, y):
        model, count = nn.Sequential(*copy.deepcopy(layers)), schedule.virtual_stages
        mine = [k for k, holder in schedule.placement.items() if holder == rank]
        runtime = bl.to_pytorch(
            schedule, (PipelineStage(model[k], k, count, bl.device()) for k in mine), mse_loss
        )
        for _ in range(2):
            model.zero_grad()
            runtime.step(*([x] if 0 in mine else []), target=y if count - 1 in mine else None)
        return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}

    ranks = bl.launch(lambda rank, _: [gradients(rank, *case) for case in cases], schedules[0].stages)
    for (_, layers, x, y), parts in zip(cases, zip(*ranks), strict=True):
        found = {name: grad for part in parts for name, grad in part.items()}
        expected = one_process(layers, x, y, mse_loss)[1]
        assert_close({name: found[name] for name in expected}, expected)


def renumbered(schedule):
    """The same schedule, with its micro-batches numbered as the last virtual stage meets them."""
    last = schedule.virtual_stages - 1
    order = [m for row in schedule.rows for k, kind, m in row if (k, kind) == (last, "F")]
    return bl.Schedule([(k, kind, order.index(m)) for k, kind, m in row] for row in schedule.rows)


@pytest.mark.slow
@pytest.mark.parametrize("stages", [1, 3])
def test_every_named_schedule_gives_one_process_gradients(float64, stages):
    assert_same_on_pytorch([sized(name, stages, count) for name in NAMES for count in (2, 5)])


@pytest.mark.slow
def test_random_placements_and_orders_do_too(float64):
    rng = random.Random(200)
    schedules = [renumbered(random_schedule(rng, most_stages=3)) for _ in range(200)]
    for stages in (2, 3):
        assert_same_on_pytorch([s for s in schedules if s.stages == stages])


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(PipelineStage, "_get_init_p2p_neighbors_ops"), reason="no such warm-up")
def test_the_warm_up_of_pytorch_2_11_leaves_out_the_turn_of_a_v():
    v = bl.Schedule([["0F0", "3F0", "3B0", "0B0"], ["1F0", "2F0", "2B0", "1B0"]])

    def peers(rank, ranks):
        stages = [PipelineStage(nn.Linear(2, 2), k, 4, bl.device()) for k in (rank, 3 - rank)]
        bl.to_pytorch(v, stages, mse_loss)
        return [op.group_peer for stage in stages for op in stage._get_init_p2p_neighbors_ops()]

    assert bl.launch(peers, ranks=2) == [[1] * 4, [0] * 4]


@pytest.mark.parametrize(
    ("rows", "loss_fn", "words"),
    [
        ([["0F1", "0F0", "0B0", "0B1"]], mse_loss, "rising order"),
        ([["0B0", "0F0"]], mse_loss, "0B0"),
        ([["0F0", "0B0"]], None, "loss_fn must be"),
        ([["0F0", "0B0"]], mse_loss, "PipelineStage objects"),
    ],
)
def test_bad_input_is_refused_with_no_process_group(rows, loss_fn, words):
    with pytest.raises(ValueError, match=words):
        bl.to_pytorch(bl.Schedule(rows), [nn.Linear(2, 2)], loss_fn)


def test_stages_that_do_not_suit_the_schedule_are_refused():
    one, two = bl.schedule("1f1b", 1, 2), bl.schedule("interleaved", 1, 2, 2)
    cases = {
        "for 2 ranks, but the process group has 1": (bl.schedule("1f1b", 2, 2), [0], 2),
        "must be 1; got 2": (one, [0], 2),
        "virtual stages [0, 1], but it was given [1]": (two, [1], 2),
        "share a weight": (two, [0, 1], 2),
    }

    def refusal(schedule, numbers, count):
        layer = nn.Linear(2, 2)
        try:
            bl.to_pytorch(schedule, [PipelineStage(layer, k, count, bl.device()) for k in numbers], mse_loss)
        except ValueError as error:
            return str(error)
        return "accepted"

    (messages,) = bl.launch(lambda rank, ranks: [refusal(*case) for case in cases.values()], ranks=1)
    for words, message in zip(cases, messages, strict=True):
        assert words in message


def test_an_answer_may_use_pytorchs_pipelining_only_where_the_exercise_says():
    def answer():
        return torch.distributed.pipelining.schedules.get_schedule_class("1F1B").__name__

    assert guarded(answer, ["to_pytorch"])() == "Schedule1F1B"
    with pytest.raises(NotAllowed, match="get_schedule_class"):
        guarded(answer, ["simulate"])()


def test_padding_stops_unless_the_loss_weighs_itself_or_pytorchs_meaning_is_asked_for(float64):
    layers, (x, y) = bl.gpt(1, width=8), bl.text_batch(8, 6)
    padded = y.clone()
    padded[5:, 2:] = -100

    def weighed(logits, targets):
        total = torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")
        return total * 4 / (padded != -100).sum()

    def grads(loss_fn, **options):
        model = nn.Sequential(*copy.deepcopy(layers))
        stage = PipelineStage(model, 0, 1, bl.device())
        runtime = bl.to_pytorch(sized("1f1b", 1), [stage], loss_fn, **options)
        for targets in (y, padded):
            model.zero_grad()
            runtime.step(x, target=targets)
        return {name: p.grad for name, p in model.named_parameters()}

    with pytest.raises(bl.WorkerError, match="MismatchError.*different padding"):
        bl.launch(lambda *_: grads(bl.gpt_loss), 1)
    ((exact, equal),) = bl.launch(
        lambda *_: (grads(weighed, scale_grads=True), grads(bl.gpt_loss, per_microbatch=True)), 1
    )
    assert_close(exact, one_process(layers, x, padded, bl.gpt_loss)[1])
    assert_close(equal, bl.run_step(layers, x, padded, bl.gpt_loss, sized("1f1b"), per_microbatch=True).grads)


def test_a_plain_sum_stops_unless_its_gradients_are_left_undivided(float64):
    layers, (x, y), total = mlp(1), torch.randn(2, 8, 5), nn.MSELoss(reduction="sum")

    def grads(*_):
        model = nn.Sequential(*copy.deepcopy(layers))
        make = partial(bl.to_pytorch, sized("1f1b", 1), loss_fn=total)
        make([PipelineStage(model, 0, 1, bl.device())], scale_grads=False).step(x, target=y)
        exact = {name: p.grad.clone() for name, p in model.named_parameters()}
        try:
            make([PipelineStage(model, 0, 1, bl.device())]).step(x, target=y)
        except bl.MismatchError as error:
            return exact, str(error)

    ((exact, error),) = bl.launch(grads, 1)
    assert_close(exact, one_process(layers, x, y, total)[1])
    assert "give scale_grads=False" in error


def test_a_loss_is_judged_by_two_real_microbatches():
    x, y = torch.randn(2, 8, 5)
    labels = torch.tensor([-100, -100, 0, 1, 2, 3, 4, 0])

    def error(loss_fn, targets, microbatches=4, **options):
        stage = PipelineStage(nn.Linear(5, 5), 0, 1, bl.device())
        try:
            bl.to_pytorch(bl.schedule("1f1b", 1, microbatches), [stage], loss_fn, **options).step(
                x, target=targets
            )
        except bl.MismatchError as error:
            return str(error)

    def check(*_):
        assert "not a sum over samples" in error(lambda out, y: mse_loss(out, y).sqrt(), y)
        assert "different padding" in error(nn.functional.cross_entropy, labels)
        assert "different padding" in error(nn.functional.cross_entropy, labels, scale_grads=False)
        assert "give scale_grads=True" in error(mse_loss, y, scale_grads=False)
        assert "give scale_grads=False" in error(lambda out, y: (out - y).square().sum() / 2, y)
        assert not error(nn.CrossEntropyLoss(reduction="sum"), labels, scale_grads=False)
        assert not error(nn.MSELoss(reduction="sum"), y, microbatches=1)

    bl.launch(check, 1)


@pytest.mark.parametrize(
    "loss_fn",
    [
        lambda out, y: nn.functional.cross_entropy(out[0], y) + out[1],
        lambda out, y: nn.functional.cross_entropy(nn.functional.dropout(out[0]), y),
    ],
    ids=["a single number in the output", "noise in the loss"],
)
def test_padding_stops_where_two_microbatches_cannot_be_compared_with_their_union(loss_fn, request):
    checked, logits = CheckedLoss(loss_fn), torch.randn(4, 3, requires_grad=True)
    output = (logits, logits.mean()) if "single" in request.node.name else (logits,)
    for _ in range(2):
        checked(output, torch.tensor([0, 1, 2, 0]))
    with pytest.raises(bl.MismatchError, match="different padding"):
        checked(output, torch.tensor([0, 1, -100, -100]))
