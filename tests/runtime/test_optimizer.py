"""Groups, schedulers and their saved state, against one process's unbroken run."""

import copy
import io
from collections import OrderedDict
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, assert_close, mlp, one_process, sized
from torch import nn
from torch.optim import lr_scheduler as rates

import bubblelab as bl

pytestmark = pytest.mark.usefixtures("float64")
SGD = partial(torch.optim.SGD, lr=0.1, momentum=0.9)
SCHEDULERS = {
    "one_cycle": lambda o: rates.OneCycleLR(o, max_lr=[0.01, 0.2, 0.05], total_steps=10),
    "plateau": lambda o: rates.ReduceLROnPlateau(o, factor=0.5, patience=2, threshold=0.5),
    "lambda": lambda o: rates.LambdaLR(o, [lambda n: 1, lambda n: 0.8**n, lambda n: n / 10]),
    "sequential": lambda o: rates.SequentialLR(
        o, [rates.LinearLR(o, total_iters=3), rates.ExponentialLR(o, 0.7), rates.StepLR(o, 2)], [3, 7]
    ),
    "restarts": lambda o: rates.CosineAnnealingWarmRestarts(o, 3),
}


def one_group_a_layer(model, lr=0.1):
    layers = {}
    for name, parameter in model.named_parameters():
        layers.setdefault(name[0], []).append((name, parameter))
    return torch.optim.AdamW([{"params": p, "lr": lr / (1 + int(n))} for n, p in layers.items()])


def test_a_sequentials_own_names_choose_groups_and_a_state_saved_by_numbers_loads():
    def by_name(model):
        groups = [{"params": [p], "lr": 0.01 if "body" in n else 0.1} for n, p in model.named_parameters()]
        return SGD(groups)

    model = nn.Sequential(OrderedDict(body=nn.Linear(5, 5), act=nn.Tanh(), head=nn.Linear(5, 5)))
    model.head.bias = model.body.bias
    alone, (x, y) = copy.deepcopy(model), torch.randn(2, 8, 5)
    optimizer = by_name(alone)
    for _ in range(2):
        optimizer.zero_grad()
        F.mse_loss(alone(x), y).backward()
        optimizer.step()
    with bl.Pipeline(model, F.mse_loss, sized("1f1b"), by_name) as pipeline:
        pipeline.step(x, y)
    model.load_state_dict(pipeline.state_dict())
    named = pipeline.optimizer_state()
    assert list(named) == [name for name, _ in model.named_parameters()]

    with bl.Pipeline(list(model), F.mse_loss, sized("1f1b"), SGD) as numbered:
        numbered.step(x, y)
    assert list(numbered.optimizer_state()) == ["0.weight", "0.bias", "2.weight"]
    with bl.Pipeline(model, F.mse_loss, sized("1f1b"), by_name) as pipeline:
        pipeline.load_optimizer_state(numbered.optimizer_state())
        assert_close(pipeline.optimizer_state()["head.weight"], numbered.optimizer_state()["2.weight"])
        pipeline.load_optimizer_state(named)
        pipeline.step(x, y)
    assert_close(pipeline.state_dict(), alone.state_dict())


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_and_named_groups_go_on_under_another_split(name):
    layers, batches = mlp(3), [tuple(torch.randn(2, 4, 5)) for _ in range(10)]
    model = copy.deepcopy(nn.Sequential(*layers))
    optimizer = one_group_a_layer(model)
    scheduler = SCHEDULERS[name](optimizer)
    for x, y in batches:
        loss = F.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step(loss.item()) if name == "plateau" else scheduler.step()
    assert optimizer.param_groups[1]["lr"] != 0.05

    state = None
    for stages, lr, part in ((2, 0.1, batches[:5]), (3, 7.0, batches[5:])):  # the saved rates win over 7
        make = partial(one_group_a_layer, lr=lr)
        options = {"scheduler": SCHEDULERS[name], "manual_scheduler": name == "plateau"}
        with bl.Pipeline(layers, F.mse_loss, sized("1f1b", stages), make, **options) as p:
            if state:
                p.load_optimizer_state(state)
            for batch in part:
                loss = p.step(*batch).loss
                if name == "plateau":
                    p.step_scheduler(loss)
            nn.Sequential(*layers).load_state_dict(p.state_dict())
            state = through_a_file(dict(p.optimizer_state()))
    assert_close(nn.Sequential(*layers).state_dict(), model.state_dict())
    assert {key: set(value) for key, value in state.items()} == {
        key: {"step", "exp_avg", "exp_avg_sq"} for key, _ in model.named_parameters()
    }


@pytest.mark.slow
def test_lr_keeps_the_ratio_of_groups_on_different_ranks_and_after_a_resume():
    def make(parameters):
        lrs = {"0": 0.025, "1": 0.0, "2": 0.1}
        return torch.optim.SGD([{"params": [p], "lr": lrs[n[0]]} for n, p in parameters.named_parameters()])

    layers, x = mlp(3), torch.randn(4, 5)
    grads = one_process(layers, x, x, F.mse_loss)[1]
    ratios = {"0": 0.25, "1": 0, "2": 1}
    before = nn.Sequential(*layers).state_dict()
    with bl.Pipeline(layers, F.mse_loss, sized("1f1b", 3), make) as pipeline:
        pipeline.step(x, x, lr=0)
        pipeline.load_optimizer_state(through_a_file(pipeline.optimizer_state()))
        pipeline.step(x, x)
        assert_close(pipeline.state_dict(), before)
        pipeline.step(x, x, lr=0.5)
        assert_close(pipeline.state_dict(), {n: w - 0.5 * ratios[n[0]] * grads[n] for n, w in before.items()})


def test_a_filter_may_empty_one_rank_and_a_scheduler_that_runs_out_costs_no_weights():
    layers, x = mlp(2), torch.randn(4, 5)
    layers[0].requires_grad_(False)
    before = nn.Sequential(*layers).state_dict()
    with bl.Pipeline(
        layers,
        F.mse_loss,
        sized("1f1b"),
        lambda parameters: SGD([p for p in parameters if p.requires_grad]),
        scheduler=lambda o: rates.OneCycleLR(o, 0.1, total_steps=4),
    ) as pipeline:
        with pytest.raises(bl.WorkerError, match="no rate for this update.*Tried to step"):
            pipeline.fit([(x, x)] * 9, progress=False)
        with pytest.raises(ValueError, match="lr= or scheduler="):
            pipeline.step(x, x, lr=0.1)
        changed = {name[0] for name, w in pipeline.state_dict().items() if not torch.equal(w, before[name])}
    assert changed == {"1"}


def test_a_state_that_does_not_fit_is_told():
    layers, x = [nn.Linear(5, 5), nn.Linear(5, 5)], torch.randn(4, 5)
    with bl.Pipeline(layers, F.mse_loss, sized("1f1b"), SGD, scheduler=SCHEDULERS["restarts"]) as pipeline:
        pipeline.step(x, x)
        state = pipeline.optimizer_state()
        for wrong, message in [
            ({f"module.{name}": value for name, value in state.items()}, "No name .* matches"),
            (SGD(layers[0].parameters()).state_dict(), "has no names"),
            ({"0.weight": {"momentum_buffer": torch.ones(3, 3)}}, "another model"),
        ]:
            with pytest.raises(ValueError, match=message):
                pipeline.load_optimizer_state(wrong)
        with pytest.warns(UserWarning, match="starts from its beginning"):
            pipeline.load_optimizer_state({name: dict(own) for name, own in state.items()})
        state["9.bias"] = {}
        with pytest.warns(UserWarning, match="9.bias.* left out"):
            pipeline.load_optimizer_state(state)


@pytest.mark.slow
def test_run_step_clips_and_tells_of_what_only_training_could_use():
    layers, x, y = mlp(2), torch.randn(4, 5), torch.randn(4, 5)
    result = bl.run_step(layers, x, y, F.mse_loss, sized("1f1b"), clip=0.01)
    model = nn.Sequential(*layers)
    F.mse_loss(model(x), y).backward()
    assert 0.01 < result.grad_norm == pytest.approx(nn.utils.clip_grad_norm_(model.parameters(), 0.01).item())
    assert_close(result.grads, {name: p.grad for name, p in model.named_parameters()})
    for option in ("optimizer", "scheduler"):
        with pytest.warns(UserWarning, match=f"uses no {option}"):
            bl.run_step(layers, x, y, F.mse_loss, sized("1f1b"), **{option: SGD})


def muon_and_adamw(parameters):
    parameters = list(parameters)
    return [
        torch.optim.Muon([p for p in parameters if p.ndim == 2], lr=0.02),
        torch.optim.AdamW([p for p in parameters if p.ndim != 2], lr=0.01),
    ]


class Both(torch.optim.Optimizer):
    def __init__(self, parameters):
        self.optimizers = muon_and_adamw(parameters)
        self.param_groups = [group for each in self.optimizers for group in each.param_groups]

    def step(self):
        for each in self.optimizers:
            each.step()

    def state_dict(self):
        return [each.state_dict() for each in self.optimizers]


class Lookahead(torch.optim.Optimizer):
    def __init__(self, parameters):
        self.inner, self.steps = torch.optim.Adam(parameters, lr=0.01), 0
        super().__init__(self.inner.param_groups, {})

    @torch.no_grad()
    def step(self):
        self.inner.step()
        self.steps += 1
        for p in self.param_groups[0]["params"]:
            slow = self.state[p].setdefault("slow", p.clone())
            if self.steps % 4 == 0:
                p.copy_(slow.lerp_(p, 0.5))


class RowWise(torch.optim.Optimizer):
    """Its state is not shaped like its parameters, as Shampoo's is not, and it counts as MADGRAD does."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        self.state["k"] = self.state.get("k", torch.zeros(1)) + 1
        for p in self.param_groups[0]["params"]:
            sketch = self.state[p].setdefault("sketch", torch.ones_like(p[:2]))
            p -= self.param_groups[0]["lr"] * p.grad / sketch.add_(p.grad[:2] ** 2).mean() / self.state["k"]


@pytest.mark.slow
@pytest.mark.parametrize("make", [muon_and_adamw, Both, Lookahead, RowWise])
def test_a_list_a_wrapper_and_an_optimizer_of_ones_own_train_and_resume(make):
    layers, x = [*mlp(2), nn.LayerNorm(5)], torch.randn(8, 5)  # the third rank has nothing for Muon
    model = copy.deepcopy(nn.Sequential(*layers))
    made = make(model.parameters())
    optimizers = made if isinstance(made, list) else [made]
    schedulers = [rates.ExponentialLR(each, 0.8) for each in optimizers]
    for _ in range(6):
        model.zero_grad()
        F.mse_loss(model(x), x).backward()
        for each in [*optimizers, *schedulers]:
            each.step()
    state = None
    for stages in (3, 2):
        scheduler = partial(rates.ExponentialLR, gamma=0.8)
        with bl.Pipeline(layers, F.mse_loss, sized("1f1b", stages), make, scheduler=scheduler) as pipeline:
            if state:
                pipeline.load_optimizer_state(state)
            pipeline.fit([(x, x)] * 3, progress=False)
            nn.Sequential(*layers).load_state_dict(pipeline.state_dict())
            state = through_a_file(pipeline.optimizer_state())
    assert_close(nn.Sequential(*layers).state_dict(), model.state_dict())


class Normalized(torch.optim.SGD):
    def step(self):
        nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 1.0)
        super().step()


class LearnedRate(torch.optim.SGD):
    """As in Prodigy, the rate follows how far all parameters have come, once that exceeds a first guess."""

    def step(self):
        (group,) = self.param_groups
        now = nn.utils.parameters_to_vector(group["params"]).detach()
        group["lr"] = max(group["lr"], float((now - vars(self).setdefault("start", now)).norm()) / 10)
        for p in group["params"]:
            p.grad.sign_()
        super().step()


class Langevin(torch.optim.SGD):
    def step(self):
        for p in self.param_groups[0]["params"]:
            p.grad += torch.randn_like(p)
        super().step()


@pytest.mark.slow
def test_an_optimizer_that_needs_all_parameters_at_once_stops_and_one_that_adds_noise_does_not():
    x = torch.randn(4, 5)
    by_place = lambda p: torch.optim.SGD([{"params": p[:1], "lr": 1.0}, {"params": p[1:]}])  # noqa: E731
    for make in (Normalized, LearnedRate, by_place):
        with pytest.raises(bl.MismatchError, match="optimizer's update differs by .*Remedy"):
            bl.Pipeline(mlp(2), F.mse_loss, sized("1f1b"), make).step(x, x)
    for make, stages in ((Normalized, 1), (Langevin, 2)):
        with bl.Pipeline(mlp(2), F.mse_loss, sized("1f1b", stages), make) as pipeline:
            assert pipeline.step(x, x).loss != pipeline.step(x, x).loss


@pytest.mark.slow
def test_a_plateau_needs_its_metric_from_the_caller():
    x, make = torch.randn(4, 5), partial(bl.Pipeline, mlp(2), F.mse_loss, sized("1f1b"), SGD)
    with pytest.raises(bl.MismatchError, match="manual_scheduler=True"):
        make(scheduler=rates.ReduceLROnPlateau).step(x, x)
    pipeline = make(scheduler=rates.ReduceLROnPlateau, manual_scheduler=True)
    with pipeline, pytest.raises(bl.WorkerError, match="needs a metric"):
        pipeline.step_scheduler()
    pipeline = make(scheduler=partial(rates.CosineAnnealingWarmRestarts, T_0=2), manual_scheduler=True)
    with pipeline, pytest.raises(bl.WorkerError, match="Only ReduceLROnPlateau"):
        pipeline.step_scheduler(0.25)


@pytest.mark.slow
@pytest.mark.parametrize("file", ["optimizer-1.pt", "optimizer-2.pt"])
def test_a_stored_state_goes_on_as_the_run_that_wrote_it_did(file):
    stored = torch.load(ROOT / "tests" / "stored" / file)
    model = nn.Sequential(*mlp(3))
    model.load_state_dict(stored["model"])
    options = {"scheduler": SCHEDULERS["plateau"], "manual_scheduler": True}
    with bl.Pipeline(model, F.mse_loss, sized("1f1b", 3), one_group_a_layer, **options) as pipeline:
        pipeline.load_optimizer_state(stored["optimizer"])
        for loss in stored["later losses"]:
            assert pipeline.step(stored["x"], stored["x"]).loss == pytest.approx(loss, abs=1e-10)
            pipeline.step_scheduler(loss)


class Twice(nn.Module):
    """As in T5, the weight's first name is not first in the alphabet."""

    def __init__(self):
        super().__init__()
        self.shared = self.decoder = nn.Linear(5, 5)

    def forward(self, x):
        return self.decoder(self.shared(x).tanh())


def test_a_weight_tied_within_a_layer_has_one_processs_name_and_resumes_under_either():
    def make(model):
        named = list(model.named_parameters())
        return SGD([{"params": [p], "lr": 0.3 if "shared" in name else 0.1} for name, p in named])

    model, x = nn.Sequential(Twice(), nn.Linear(5, 5)), torch.randn(8, 5)
    expected, state = copy.deepcopy(model), None
    optimizer = make(expected)
    for _ in range(2):
        optimizer.zero_grad()
        F.mse_loss(expected(x), x).backward()
        optimizer.step()
        with bl.Pipeline(model, F.mse_loss, sized("1f1b"), make) as pipeline:
            if state:  # an earlier release saved it under the other name
                pipeline.load_optimizer_state({k.replace("shared", "decoder"): v for k, v in state.items()})
            pipeline.step(x, x)
        model.load_state_dict(pipeline.state_dict())
        state = pipeline.optimizer_state()
        assert list(state) == [name for name, _ in model.named_parameters()]
    assert_close(model.state_dict(), expected.state_dict())


@pytest.mark.slow
def test_a_resume_keeps_a_rate_that_the_schedulers_changing_variable_led_to():
    factor, x = [1.0], torch.randn(4, 5)
    options = {"scheduler": lambda optimizer: rates.MultiplicativeLR(optimizer, lambda step: factor[0])}
    sgd = partial(torch.optim.SGD, lr=0.1)
    with bl.Pipeline(mlp(2), F.mse_loss, sized("1f1b"), sgd, **options) as pipeline:
        pipeline.fit([(x, x)] * 3, progress=False)
        factor[0] = 0.5
        for _ in range(2):
            pipeline.step(x, x)
            pipeline.load_optimizer_state(through_a_file(pipeline.optimizer_state()))
        before = pipeline.state_dict()
        pipeline.backward(x, x)
        grads = pipeline.grads()
        pipeline.update()
        assert_close(pipeline.state_dict(), {name: w - 0.025 * grads[name] for name, w in before.items()})


def test_a_stored_state_keeps_the_rate_of_a_scheduler_whose_variable_had_changed():
    stored = torch.load(ROOT / "tests/stored/optimizer-3.pt")
    model = nn.Sequential(*mlp(2))
    model.load_state_dict(stored["model"])
    halving = partial(rates.MultiplicativeLR, lr_lambda=lambda step: 0.5)
    with bl.Pipeline(model, F.mse_loss, sized("1f1b"), SGD, scheduler=halving) as pipeline:
        pipeline.load_optimizer_state(stored["optimizer"])
        losses = pipeline.fit([(stored["x"], stored["x"])] * 3, progress=False)
    assert losses == pytest.approx(stored["later losses"], abs=1e-10)
