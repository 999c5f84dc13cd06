"""The export's comparison with eager PyTorch passes rounding, and nothing else."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from dshost.export import Refusal
from export_graphs import build, interpret
from export_models import points


def build_with(monkeypatch, loss, spoil=lambda outputs: outputs):
    interpret(monkeypatch, spoil)
    return build(nn.Linear(6, 3), loss, [points(8, 0).tensors])


def square(model, batch):
    return model(batch[0]).square().mean()


@pytest.mark.parametrize(
    ("position", "message"), [(0, "'loss' is off by"), (-1, "the gradient of 'bias' is off by")]
)
def test_a_graph_that_is_off_by_a_twentieth_is_not_written(monkeypatch, position, message):
    def spoil(outputs):
        outputs[position] = outputs[position] * 1.05
        return outputs

    with pytest.raises(Refusal, match=message):
        build_with(monkeypatch, square, spoil)


def test_a_graph_that_is_off_at_one_point_alone_passes_and_the_weights_stay(monkeypatch):
    factors = iter([1.05])
    torch.manual_seed(0)
    (graph,) = build_with(monkeypatch, square, lambda x: [*x[:-1], x[-1] * next(factors, 1)])
    torch.manual_seed(0)
    assert graph.program.model.weight.equal(nn.Linear(6, 3).weight)


def test_a_branch_on_one_batch_size_is_found_by_trying_that_size(monkeypatch):
    def loss(model, batch):
        return square(model, batch) * (2 if batch[0].shape[0] == 13 else 1)

    with pytest.raises(Refusal, match="differs from PyTorch for a batch of 13") as caught:
        build_with(monkeypatch, loss)
    assert caught.value.line.number == loss.__code__.co_firstlineno + 1


def test_a_branch_on_a_batch_of_one_gets_a_graph_of_its_own(monkeypatch):
    built = build_with(monkeypatch, lambda m, b: square(m, b) * (2 if len(b[0]) == 1 else 1))
    assert [graph.ranges["batch"][0] for graph in built] == [2, 1]


def rounded_otherwise(inputs):
    """As a compiled sum would, in another order: the batch is off in its last bit."""
    *weights, x, seed, clock = inputs
    ways = torch.randn(x.shape, generator=torch.Generator().manual_seed(0)) * torch.inf
    return [*weights, x.nextafter(ways), seed, clock]


def on_a_kink(level=5):
    """Half of the rows are flat, so the activation's input is zero but for rounding."""
    model = nn.Sequential(nn.Linear(30, 16), nn.LeakyReLU(), nn.Linear(16, 4))
    nn.init.zeros_(model[0].bias)
    rows = level * torch.rand(8, 1) + torch.arange(8)[:, None] % 2 * torch.randn(8, 30)
    return model, lambda m, x: (m(x - x.mean(1, keepdim=True)) - 1).square().mean(), [rows]


def on_a_kink_far_from_zero():
    return on_a_kink(500)


def only_noise():
    """The one gradient is of a bias before a batch norm."""
    model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh()).requires_grad_(False)
    model[0].bias.requires_grad_()
    return model, lambda m, x: (m(x) - 1).square().mean(), [torch.randn(8, 6)]


def at_the_minimum():
    model = nn.Linear(6, 6, bias=False)
    nn.init.eye_(model.weight)
    return model, lambda m, x: functional.mse_loss(m(x), x * 3 / 3), [torch.randn(8, 6)]


def with_a_faint_layer():
    model = nn.Sequential(nn.Linear(6, 3), nn.Linear(6, 3))
    return model, lambda m, x: (1e-4 * m[0](x) + m[1](x)).square().mean(), [torch.randn(8, 6)]


HARD = [on_a_kink, on_a_kink_far_from_zero, only_noise, at_the_minimum, with_a_faint_layer]


@pytest.mark.parametrize("make", HARD)
def test_a_gradient_that_rounding_decides_passes(monkeypatch, make):
    torch.manual_seed(0)
    interpret(monkeypatch, meddle=rounded_otherwise)
    assert build(*make())


@pytest.mark.parametrize("make", HARD)
def test_a_wrong_gradient_of_such_a_model_does_not(monkeypatch, make):
    torch.manual_seed(0)
    position = 2 if make in (on_a_kink, on_a_kink_far_from_zero) else 1  # the zero bias

    def spoil(outputs):
        outputs[position] = outputs[position] * 1.05 + (1e-3 if make is only_noise else 0)
        return outputs

    interpret(monkeypatch, spoil, rounded_otherwise)
    with pytest.raises(Refusal, match=r"the gradient of .* is off by"):
        build(*make())


def test_a_graph_that_is_not_finite_where_training_starts_is_not_written(monkeypatch):
    factors = iter([torch.nan])
    with pytest.raises(Refusal, match="the gradient of 'bias' is not finite"):
        build_with(monkeypatch, square, lambda x: [*x[:-1], x[-1] * next(factors, 1)])


def test_moved_weights_at_which_pytorch_has_no_numbers_excuse_nothing(monkeypatch):
    model = nn.Linear(6, 3)
    nn.init.ones_(model.bias)
    interpret(monkeypatch, lambda x: [*x[:-1], x[-1] * 2])
    with pytest.raises(Refusal, match="the gradient of 'bias' is off by"):
        build(model, lambda m, x: (m(x) * (1.0001 - m.bias).log()).mean(), [torch.randn(8, 6)])


@pytest.mark.slow
def test_compiled_biases_whose_gradients_are_noise_pass():
    """A batch norm removes the convolution's bias, and the softmax that of the keys."""

    def loss(model, x):
        h = model[0](x + 3).flatten(2).mT[:, None]
        mixed = functional.scaled_dot_product_attention(*(part(h) for part in model[1:]))
        return (functional.dropout(mixed, 0.1) - 1).square().mean()

    torch.manual_seed(0)
    body = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())
    model = nn.ModuleList([body, *(nn.Linear(8, 8) for _ in range(3))])
    assert build(model, loss, [torch.randn(4, 3, 8, 8)])
