"""`tensmith.train_step`, beside the same training in eager."""

import copy
import io
from functools import partial

import pytest
import torch
from profiles import read
from torch import nn, optim
from torch.export import Dim
from torch.testing import assert_close
from trainees import Twin, convolutional, images, perceptron, published, rows

import tensmith
from tensmith import TensmithError, profiler

OPTIMIZERS = {
    "sgd": partial(optim.SGD, lr=0.1),
    "nesterov": partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.01),
    "dampened": partial(optim.SGD, lr=0.1, momentum=0.9, dampening=0.5, maximize=True),
    "adam": partial(optim.Adam, lr=0.01, weight_decay=0.1, betas=(0.0, 0.9)),
    "amsgrad": partial(optim.Adam, lr=torch.tensor(0.01), amsgrad=True, maximize=True),
    "adamw": partial(optim.AdamW, lr=0.01, fused=True),
    "rmsprop": partial(optim.RMSprop, lr=0.01),
    "centered": partial(optim.RMSprop, lr=0.01, centered=True, momentum=0.5, weight_decay=0.1),
}


def pair(model, make=OPTIMIZERS["nesterov"], **options):
    optimizer = make(model.parameters())
    return tensmith.train_step(model, optimizer, **options), Twin(model, optimizer, **options)


@pytest.mark.sample(3)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_optimiser_takes_eagers_steps(name):
    step, twin = pair(perceptron(), OPTIMIZERS[name])
    for _ in range(5):
        twin.follow(step, *rows())


def test_groups_frozen_weights_and_a_scheduler_need_one_build(builds):
    model = perceptron()
    first, _, last = model.layers
    first.bias.requires_grad_(False)
    model.unused = nn.Parameter(torch.ones(3))
    groups = [{"params": first.parameters(), "weight_decay": 0}, {"params": last.parameters()}]
    optimizer = optim.AdamW([*groups, {"params": [model.unused]}], 0.01)
    twin, step = Twin(model, optimizer), tensmith.train_step(model, optimizer, rows())
    schedulers = [optim.lr_scheduler.OneCycleLR(x, 0.05, 9) for x in (optimizer, twin.optimizer)]
    for _ in range(6):
        twin.follow(step, *rows())
        for scheduler in schedulers:
            scheduler.step()
    assert len(builds) == 1 and first.weight.grad is None
    for network in (model, twin.model):
        network.layers[0].bias.requires_grad_()
    twin.follow(step, *rows())


def test_clipping_and_accumulation():
    step, twin = pair(perceptron(), OPTIMIZERS["adamw"], max_grad_norm=0.3, accumulation_steps=3)
    for _ in range(7):
        twin.follow(step, *rows())


def test_batch_statistics_a_last_short_batch_and_a_change_of_mode(builds):
    step, twin = pair(model := convolutional())
    for count in (4, 4, 3, 20):
        twin.follow(step, *images(count))
    assert len(builds) == 2
    for network in (model, twin.model):
        network.eval()
    twin.follow(step, *images())


@pytest.mark.long
def test_declared_sizes_are_saved_too(builds, tmp_path):
    optimizer, axes = optim.SGD((model := perceptron()).parameters(), 0.1), {0: Dim("n", max=64)}
    step = tensmith.train_step(model, optimizer, rows(), dynamic_shapes=(axes, axes))
    twin = Twin(model, optimizer)
    for count in (5, 64, 1):
        twin.follow(step, *rows(count))
    step.save(tmp_path / "step.tsm")
    loaded = tensmith.load(tmp_path / "step.tsm")
    for batch in map(rows, (1, 7, 64)):
        assert loaded(*batch)[1] == pytest.approx(twin(*batch).item(), rel=1e-5)


@pytest.mark.sample(1)
@pytest.mark.parametrize("kind", ["llama", "bert", "vit", "resnet"])
def test_published_architectures(kind):
    model, arguments = published(kind, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    step, twin = pair(model)
    for _ in range(3):
        twin.follow(step, **arguments(4))


@pytest.mark.long
def test_lora_leaves_the_rest_alone():
    import peft

    base, arguments = published("llama")
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"]))
    before = copy.deepcopy(model.state_dict())
    step, twin = pair(model)
    for _ in range(3):
        twin.follow(step, **arguments(4))
    assert all(x.equal(before[name]) != ("lora" in name) for name, x in model.state_dict().items())


def test_a_checkpoint_resumes_to_the_same_bits_with_dropout():
    def start():
        optimizer = optim.Adam((model := perceptron(nn.Dropout(0.3))).parameters(), 0.01)
        return model, optimizer, tensmith.train_step(model, optimizer)

    batches, (model, optimizer, step) = [rows() for _ in range(6)], start()
    for batch in batches[:3]:
        step(*batch)
    torch.save(
        (model.state_dict(), optimizer.state_dict(), torch.get_rng_state()), x := io.BytesIO()
    )
    losses, final = [step(*batch)[1] for batch in batches[3:]], copy.deepcopy(model.state_dict())
    assert not step(*batches[0])[0].equal(step(*batches[0])[0])
    for again, its_optimizer, its_step in (start(), (model, optimizer, step)):
        weights, state, random = torch.load(io.BytesIO(x.getvalue()))
        again.load_state_dict(weights)
        its_optimizer.load_state_dict(state)
        torch.set_rng_state(random)
        assert [its_step(*batch)[1] for batch in batches[3:]] == losses
        assert_close(again.state_dict(), final, rtol=0, atol=0)


def test_dropouts_gradient_has_the_mask_of_its_result():
    class Dropped(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(4000))

        def forward(self):
            return (y := nn.functional.dropout(self.weight, 0.25)), y.sum()

    kept, _ = tensmith.train_step(model := Dropped(), optim.SGD(model.parameters(), 1))()
    assert_close(1 - model.weight.detach(), kept)
    assert 0.72 < kept.count_nonzero() / 4000 < 0.78


def test_a_step_that_fails_changes_nothing_and_eager_may_take_turns():
    step, twin = pair(model := perceptron(nn.BatchNorm1d(20)), OPTIMIZERS["nesterov"])
    twin.follow(step, *rows())
    with pytest.raises(TensmithError, match="out of range"):
        step(rows()[0], torch.full((8,), 3))
    batch, optimizer = rows(), step._optimizer
    model(*batch)[1].backward()
    optimizer.step()
    twin(*batch)
    twin.follow(step, *rows())


def test_a_custom_function_has_its_own_backward():
    class Reversed(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x.round()

        @staticmethod
        def backward(context, gradient):
            return -0.5 * gradient

    class Layer(nn.Module):
        def forward(self, x):
            return torch.utils.checkpoint.checkpoint(
                torch.sin, Reversed.apply(x), use_reentrant=False
            )

    step, twin = pair(perceptron(Layer()))
    for _ in range(2):
        twin.follow(step, *rows())


def test_bf16_is_autocast():
    step, twin = pair(model := perceptron(), OPTIMIZERS["sgd"])
    batch, optimizer = rows(), optim.SGD((other := copy.deepcopy(model)).parameters(), 0.1)
    with torch.autocast("cpu"):
        (logits, loss), expected = step(*batch), twin(*batch)
    assert logits.dtype == torch.bfloat16
    assert_close(loss, expected, rtol=1e-2, atol=0)
    assert_close(model.state_dict(), twin.model.state_dict(), rtol=0, atol=1e-3)
    assert tensmith.train_step(other, optimizer, precision="bf16")(*batch)[1] == loss


def test_the_profiler_shows_backward_steps_under_their_modules(tmp_path):
    step, _ = pair(perceptron(), OPTIMIZERS["adam"])
    step(*rows())
    profiler.start(str(tmp_path / "p"))
    step(*rows())
    profiler.finalize()
    tree = read(str(tmp_path / "p"))
    assert any(name.startswith("matmul") for name in tree["layers"]["2"]["backward"].children)
    updates = tree["layers"]["0"]["update"].steps
    assert len(updates) >= 2 and all(x.total() > 0 for x in updates)


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (optim.Adagrad, {}, "got Adagrad"),
        (optim.SGD, {"precision": "int8"}, "not in 'int8'"),
        (optim.SGD, {"calibration": []}, "no option 'calibration'"),
        (optim.SGD, {"max_grad_norm": -1}, "max_grad_norm"),
        (optim.SGD, {"accumulation_steps": 0.5}, "accumulation_steps"),
        (lambda _: optim.SGD(perceptron().parameters()), {}, "not the model's"),
    ],
)
def test_mistakes_are_named(make, options, message):
    model = perceptron()
    with pytest.raises(TensmithError, match=message):
        tensmith.train_step(model, make(model.parameters()), rows(), **options)


def test_a_model_must_give_its_loss_and_hooks_are_not_skipped():
    layers = perceptron().layers
    with pytest.raises(TensmithError, match=r"must return its loss.*\(8, 3\)"):
        tensmith.train_step(layers, optim.SGD(layers.parameters()), rows()[:1])
    step, _ = pair(model := perceptron())
    step(*rows())
    model.layers[0].weight.register_hook(torch.zeros_like)
    with pytest.raises(TensmithError, match="hooks"):
        step(*rows())
