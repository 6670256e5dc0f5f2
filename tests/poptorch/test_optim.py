"""`poptorch.optim` and `setOptimizer`, against torch's optimisers or the published formulas."""

import copy
import pickle

import pytest
import torch
from poptorch_models import Regression, Weighted, assert_same_weights, batch, eager_step, twins
from torch.testing import assert_close

import tensmith.compat.poptorch as poptorch
from tensmith.compat.poptorch import optim


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("name", "settings", "extras"),
    [
        ("SGD", {"momentum": 0.9, "weight_decay": 0.1}, {"loss_scaling": 64.0}),
        ("SGD", {"momentum": 0.9, "nesterov": True}, {"max_grad_norm": 0.1}),
        ("SGD", {"momentum": 0.5}, {"use_combined_accum": True, "velocity_scaling": 8.0}),
        ("Adam", {"weight_decay": 0.1, "amsgrad": True}, {"accum_type": torch.float16}),
        ("AdamW", {"betas": (0.8, 0.9)}, {"max_grad_norm": 0.1, "loss_scaling": 8.0}),
        ("RMSprop", {"momentum": 0.5, "centered": True, "weight_decay": 0.1}, {}),
    ],
)
def test_those_that_torch_has(name, settings, extras):
    model, twin = twins(Regression())
    ours = getattr(optim, name)(model.parameters(), 0.05, **settings, **extras)
    theirs = getattr(torch.optim, name)(twin.parameters(), 0.05, **settings)
    limit, training = extras.get("max_grad_norm", 1e9), poptorch.trainingModel(model, None, ours)

    def clip(*_):
        torch.nn.utils.clip_grad_norm_(twin.parameters(), limit)

    theirs.register_step_pre_hook(clip)
    for x, y in (batch() for _ in range(4)):
        assert_close(training(x, y), eager_step(twin, theirs, x, y))
    assert_same_weights(model, twin)
    assert_close(ours.state_dict()["state"], theirs.state_dict()["state"])


def dampened(momentum):
    def change(weights, gradient, state, step):
        state["v"] = momentum * state.get("v", 0) + 0.75 * (gradient + 0.1 * weights)
        return 0.05 * state["v"]

    return change


def adam(corrects, most=None):
    def change(weights, gradient, state, step):
        first = state["m"] = 0.9 * state.get("m", 0) + 0.1 * gradient
        second = state["v"] = 0.999 * state.get("v", 0) + 0.001 * gradient**2
        if corrects:
            first, second = first / (1 - 0.9**step), second / (1 - 0.999**step)
        update = first / (second.sqrt() + 1e-8) + 0.01 * weights
        if most is None or not weights.any():
            return 0.05 * update
        return 0.05 * update * min(weights.norm(), most) / update.norm()

    return change


def tensorflow(weights, gradient, state, step):
    state["square"] = 0.99 * state.get("square", 1) + 0.01 * gradient**2
    state["mean"] = 0.99 * state.get("mean", 0) + 0.01 * gradient
    spread = (state["square"] - state["mean"] ** 2 + 0.1).sqrt()
    state["v"] = 0.5 * state.get("v", 0) + 0.05 * gradient / spread
    return state["v"]


def follow(step, model, change):
    """Takes four steps, and checks each against `change` in float64."""
    torch.nn.init.zeros_(model.bias)  # LAMB has a rule for a norm of zero.
    twin, states = copy.deepcopy(model).double(), [{}, {}]
    for number in range(1, 5):
        x, y = batch()
        step(x, y)
        gradients = torch.autograd.grad(twin(x.double(), y.double())[1], list(twin.parameters()))
        for weights, gradient, state in zip(twin.parameters(), gradients, states, strict=True):
            weights.data -= change(weights.data, gradient, state, number)
        assert_same_weights(model, copy.deepcopy(twin).float())


DAMPENING = {"dampening": 0.25, "weight_decay": 0.1}
TENSORFLOW = {"use_tf_variant": True, "momentum": 0.5, "centered": True, "eps": 0.1}


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    ("kind", "settings", "change"),
    [
        (optim.LAMB, {}, adam(True, most=65500)),
        (optim.LAMB, {"bias_correction": False, "max_weight_norm": 0.2}, adam(False, most=0.2)),
        (optim.AdamW, {"bias_correction": False}, adam(False)),
        (optim.RMSprop, TENSORFLOW, tensorflow),
        (optim.SGD, DAMPENING, dampened(0)),
        (torch.optim.SGD, DAMPENING | {"momentum": 0.9}, dampened(0.9)),
    ],
)
def test_poptorchs_own_formulas(kind, settings, change):
    model = Regression()
    optimizer = kind(model.parameters(), lr=0.05, **settings)
    follow(poptorch.trainingModel(model, optimizer=optimizer), model, change)


def test_lamb_steps_in_eager_too():
    model = Regression()
    optimizer = optim.LAMB(model.parameters(), 0.05, max_weight_norm=0.2)
    follow(lambda *args: eager_step(model, optimizer, *args), model, adam(True, most=0.2))


def test_settings_count_from_set_optimizer_and_moments_last(builds):
    (model, twin), (x, y) = twins(Regression()), batch()
    ours, theirs = optim.Adam(model.parameters(), 0.1), torch.optim.Adam(twin.parameters(), 0.1)
    training = poptorch.trainingModel(model, optimizer=ours)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(ours, 0.5)

    def step_at(rate):
        theirs.param_groups[0]["lr"] = rate
        training(x, y)
        eager_step(twin, theirs, x, y)
        assert_same_weights(model, twin)

    step_at(0.1)
    scheduler.step()
    step_at(0.1)
    training.setOptimizer(ours)
    step_at(0.05)
    checkpoint = copy.deepcopy(ours.state_dict())
    training.setOptimizer(successor := torch.optim.Adam(model.parameters(), 0.02))
    step_at(0.02)
    assert_close(ours.state_dict()["state"], checkpoint["state"], rtol=0, atol=0)
    for optimizer in (successor, theirs):
        optimizer.load_state_dict(copy.deepcopy(checkpoint))
    step_at(0.05)
    assert len(builds) == 1


@pytest.mark.long
def test_another_kind_of_optimiser_or_another_limit_builds_again():
    (model, twin), (x, y) = twins(Regression()), batch()
    training = poptorch.trainingModel(model, optimizer=optim.SGD(model.parameters(), 0.1, 0.9))
    training(x, y)
    eager_step(twin, torch.optim.SGD(twin.parameters(), 0.1, 0.9), x, y)
    ours = optim.RMSprop([model.weight], momentum=0.9)
    theirs = torch.optim.RMSprop([twin.weight], momentum=0.9)
    for ours.loss_scaling in (1.0, 4.0):
        training.setOptimizer(ours)
        training(x, y)
        eager_step(twin, theirs, x, y)
        assert_same_weights(model, twin)


@pytest.mark.long
def test_loss_scaling_keeps_small_gradients_of_float16():
    def moment(scale):
        model = Weighted(lambda out, y: poptorch.identity_loss(out.float() * 2**-30, "sum")).half()
        optimizer = optim.Adam(model.parameters(), loss_scaling=scale)
        poptorch.trainingModel(model, optimizer=optimizer)(*(x.half() for x in batch()))
        optimizer.load_state_dict(optimizer.state_dict())
        return optimizer.state[model.bias]["exp_avg"] * 2**30

    assert not moment(1.0).any()
    assert_close(moment(2.0**20), torch.full((2,), 0.1 * 4))


def test_extra_arguments_are_attributes_that_a_copy_keeps():
    optimizer = optim.AdamW(Regression().parameters(), None, loss_scaling=2.0, eps=0.1)
    optimizer.variable_attrs.markAsConstant("eps")
    for twin in (copy.copy(optimizer), pickle.loads(pickle.dumps(optimizer))):
        assert (twin.loss_scaling, twin.bias_correction, twin.defaults["lr"]) == (2, True, 1e-3)
        assert twin.variable_attrs.isConstant("eps") and isinstance(twin, torch.optim.AdamW)
        assert not twin.variable_attrs.isConstant("loss_scaling")


class Sign(torch.optim.SGD):
    def step(self):
        raise NotImplementedError


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (torch.optim.Adagrad, "Got Adagrad"),
        (Sign, "no step of its own"),
        (lambda x: optim.SGD(x, 0.1, loss_scaling=0), "loss_scaling must be a positive"),
        (lambda x: optim.Adam(x, max_grad_norm=-1), "max_grad_norm must be a positive"),
        (lambda x: optim.Adam(x, accum_type=torch.int8), "accum_type must be"),
        (lambda x: optim.Adam(x, 0.1, lr=0.1), "each argument once"),
        (lambda x: optim.LAMB(x, momentum=0.9), "no argument 'momentum'"),
        (lambda x: optim.LAMB(x, betas=(0.9, 1)), "betas must be"),
        (lambda x: optim.LAMB(x, lr=-1), "lr must not be negative"),
    ],
)
def test_mistakes(make, message):
    model = Regression()
    with pytest.raises(poptorch.Error, match=message):
        poptorch.trainingModel(model, optimizer=make(model.parameters()))
