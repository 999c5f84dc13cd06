"""What an exported step's loss is taken to be a mean over."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from dshost.export.batch import Layout
from dshost.export.plain_module import plain_steps
from dshost.export.program import Program
from dshost.export.tracing import trace
from dshost.export.weights import weights_of


def in_place(kind, size):
    kind += size
    return kind


def numbers_and_gradients(combine, labels, split="train"):
    """Of the traced graph, and PyTorch's loss and model."""
    torch.manual_seed(0)
    model, batch = nn.Linear(3, 3), (torch.randn(4, 3), torch.tensor(labels))

    def loss(model, batch):
        output = model(batch[0])
        kind = functional.cross_entropy(output[:, :2], batch[1]).nan_to_num()
        return combine(kind * 1, output[:, 2].square().mean())

    layout, weights = Layout.of([batch], None, "cpu"), weights_of(model)
    step = plain_steps(model, loss, None)[split]
    program = Program(model, weights, step, layout, split, "fp32", "cpu", None)
    inputs = [*(x.tensor.detach() for x in weights), *batch, torch.ones(()), torch.ones(2).long()]
    return trace(program, layout.sizes).graph(*inputs), loss(model, batch), model


@pytest.mark.parametrize("combine", [torch.add, in_place, lambda kind, size: size])
def test_another_term_is_trained_in_a_batch_without_labels(combine):
    (numbers, *gradients), loss, model = numbers_and_gradients(combine, [-100] * 4)
    assert numbers.tolist() == pytest.approx([4 * loss.item(), 4])
    torch.testing.assert_close(gradients, list(torch.autograd.grad(4 * loss, model.parameters())))


@pytest.mark.parametrize(
    ("split", "combine"),
    [
        ("train", lambda kind, size: kind),
        ("train", lambda kind, size: sum([0.5 * kind.float()]).mean()),
        ("train", lambda kind, size: torch.where(kind.isnan(), 0, kind)),
        ("val", lambda kind, size: kind.item()),
    ],
)
def test_a_cross_entropy_alone_is_weighted_by_its_labels(split, combine):
    (numbers, *_), _, _ = numbers_and_gradients(combine, [0, -100, 1, 1], split)
    assert numbers[1] == 3
