"""Recurrent layers and distributions, against eager PyTorch."""

import pytest
import torch
from torch import distributions, nn
from torch._inductor import config
from torch.distributions import Beta, Categorical, MultivariateNormal, Normal, kl_divergence
from torch.nn import functional
from torch.utils import _pytree as pytree

from dshost.export import Refusal
from dshost.export.tracing import LARGEST
from export_graphs import build, interpret

ANY_SIZE = {"batch": (1, LARGEST), "length of 0": (1, LARGEST)}


@pytest.fixture(autouse=True)
def same_weights():
    torch.manual_seed(0)


def lines(*lengths):
    return [torch.randn(4, length, 3) for length in lengths]


def of_all_outputs(model, x):
    outputs = model(x if model.batch_first else x.transpose(0, 1))
    return sum((each - 1).square().mean() for each in pytree.tree_leaves(outputs))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.LSTM, {"num_layers": 2, "dropout": 0.3, "bidirectional": True, "batch_first": True}),
        (nn.LSTM, {"proj_size": 2}),
        (nn.LSTM, {"proj_size": 2, "bias": False}),
        (nn.GRU, {"num_layers": 2, "dropout": 0.3}),
        (nn.RNN, {"bias": False}),
        (nn.RNN, {"nonlinearity": "relu"}),
    ],
)
def test_one_graph_runs_a_recurrent_layer_at_any_length(monkeypatch, kind, options):
    interpret(monkeypatch)
    (graph,) = build(kind(3, 5, **options), of_all_outputs, lines(6, 7))
    assert graph.ranges == ANY_SIZE


@pytest.mark.parametrize(("split", "precision"), [("val", "fp32"), ("train", "bf16")])
def test_a_recurrent_layer_evaluates_and_computes_in_16_bits(monkeypatch, split, precision):
    interpret(monkeypatch)
    (graph,) = build(nn.GRU(3, 5, 2, dropout=0.3), of_all_outputs, lines(6, 7), split, precision)
    assert graph.ranges == ANY_SIZE


def test_a_decoder_passes_the_gradient_of_its_first_state_to_the_encoder(monkeypatch):
    def loss(model, x):
        return model[1](x, model[0](x)[1])[0][:, -1].square().mean()

    interpret(monkeypatch)
    model = nn.ModuleList(nn.LSTM(3, 5, batch_first=True) for _ in range(2))
    (graph,) = build(model, loss, lines(3, 4))
    assert len(graph.program.gradients) == 8


def test_a_loop_over_positions_is_told_to_pad_and_that_works(monkeypatch):
    def loss(cell, x):
        state = None
        for position in range(x.shape[1]):
            state = cell(x[:, position], state)
        return state[0].square().mean()

    interpret(monkeypatch)
    with pytest.raises(Refusal, match="pad every sample to one length"):
        build(nn.LSTMCell(3, 5), loss, lines(2, 3))
    assert build(nn.LSTMCell(3, 5), loss, lines(3, 3), sequences=[])


def drawn(distribution):
    draws = distribution.rsample() if distribution.has_rsample else distribution.sample()
    return distribution.log_prob(draws).mean() + draws.float().square().mean()


def diagonal(h):
    return MultivariateNormal(h, scale_tril=h.exp().diag_embed())


DISTRIBUTIONS = {
    "normal": lambda h: drawn(Normal(h, h.exp(), validate_args=True)),
    "divergence": lambda h: kl_divergence(Normal(h, h.exp()), Normal(0, 1)).mean(),
    "multivariate": lambda h: drawn(diagonal(h)) + kl_divergence(diagonal(h), diagonal(-h)).mean(),
    "categorical": lambda h: drawn(Categorical(logits=h)) + Categorical(logits=h).entropy().mean(),
    "beta": lambda h: drawn(Beta(h.exp(), 2.0)),
    "gamma": lambda h: drawn(distributions.Gamma(h.exp(), 2.0)),
    "binomial": lambda h: drawn(distributions.Binomial(5, logits=h)),
    "gaussian_nll_loss": lambda h: functional.gaussian_nll_loss(h, h * 0, h.exp()),
}


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_a_distribution_draws_and_scores_as_in_pytorch(monkeypatch, name):
    interpret(monkeypatch)
    (graph,) = build(nn.Linear(4, 3), lambda m, x: DISTRIBUTIONS[name](m(x)), [torch.randn(5, 4)])
    assert graph.ranges == {"batch": (1, LARGEST)}


def test_an_example_that_a_distribution_rejects_is_still_refused():
    with pytest.raises(Refusal, match=r"fails in plain PyTorch .*Expected parameter scale"):
        build(nn.Linear(4, 3), lambda m, x: drawn(Normal(m(x), -1)), [torch.randn(5, 4)])


@pytest.fixture
def quick_compiler():
    options = {"compile_threads": 1, "aot_inductor.compile_wrapper_opt_level": "O0"}
    with config.patch(options):
        yield


def test_a_loop_and_a_draw_of_a_constant_compile(quick_compiler):
    def loss(model, x):
        return Beta(model(x)[0].exp(), 2.0).rsample().mean()

    (graph,) = build(nn.RNN(3, 2, batch_first=True), loss, lines(6, 7))
    assert graph.ranges == ANY_SIZE


@pytest.mark.slow
def test_all_distributions_compile(quick_compiler):
    def loss(model, x):
        return sum(score(model(x)) for score in DISTRIBUTIONS.values())

    assert build(nn.Linear(4, 3), loss, [torch.randn(5, 4)])
