"""nn.LSTM, nn.GRU and nn.RNN as loops in the graph. PyTorch's tracer would unroll them, which fixes
the sequence's length and compiles every position by itself."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.scan import scan_op
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from dshost.export.recurrent_cells import CELLS, Cell
from dshost.export.refusal import Refusal, current_line

_Tensors = Sequence[Tensor]


def _scan(
    body: Callable[[_Tensors, _Tensors, _Tensors], tuple[_Tensors, _Tensors]],
    start: _Tensors,
    sequences: _Tensors,
    constants: _Tensors,
) -> tuple[_Tensors, _Tensors]:
    """The body takes the state, a position of each sequence and the constants, and gives the next
    state and some outputs. Gives the last state, and the outputs of all positions."""
    first, second = len(start), len(start) + len(sequences)

    def copies(tensors: _Tensors) -> list[Tensor]:  # a loop's tensors must not share memory
        return [x.clone(memory_format=torch.contiguous_format) for x in tensors]

    def flat(*values: Any) -> list[Tensor]:
        state, outputs = body(
            values[:first], values[first:second], values[second:][: len(constants)]
        )
        return copies([*state, *outputs])

    # Inductor looks for the sizes of the outputs among the arguments.
    sizes = [x for x in sequences[0].shape[:2] if isinstance(x, torch.SymInt)]
    with torch.autocast(start[0].device.type, enabled=False):
        results = scan_op(
            flat, copies(start), [x.contiguous() for x in sequences], (*constants, *sizes)
        )
    return results[:first], results[first:]


def _summed_products(gradients: Tensor, inputs: Tensor) -> Tensor:
    return gradients.flatten(0, 1).t() @ inputs.flatten(0, 1)


class _Recurrence(torch.autograd.Function):
    """The scan's own backward pass drops the state's gradient if the first state needs none."""

    @staticmethod
    def forward(
        ctx: Any,
        cell: Cell,
        given: Tensor,
        weight: Tensor,
        bias: Tensor,
        projection: Tensor | None,
        *start: Tensor,
    ) -> tuple[Tensor, ...]:
        def advance(state: _Tensors, now: _Tensors, weights: _Tensors) -> tuple[_Tensors, _Tensors]:
            recalled = functional.linear(state[0], *weights[:2])
            hidden, *rest = cell.forward(now[0], recalled, state)
            if projection is not None:
                hidden = functional.linear(hidden, weights[2])
            return [hidden, *rest], [hidden, recalled, *state]

        weights = [x for x in (weight, bias, projection) if x is not None]
        last, (outputs, *history) = _scan(advance, start, [given], weights)
        ctx.cell = cell
        ctx.save_for_backward(weight, projection, given, *history)
        return outputs, *last

    @staticmethod
    def backward(ctx: Any, d_outputs: Tensor, *d_last: Tensor) -> tuple[Tensor | None, ...]:
        weight, projection, given, recalled, *states = ctx.saved_tensors

        def retreat(later: _Tensors, now: _Tensors, weights: _Tensors) -> tuple[_Tensors, _Tensors]:
            d_output, given, recalled, *state = now
            d_hidden = later[0] + d_output
            d_next = [d_hidden if projection is None else d_hidden @ weights[1], *later[1:]]
            d_given, d_recalled, d_state = ctx.cell.backward(given, recalled, state, d_next)
            d_earlier = [d_state[0] + d_recalled @ weights[0], *d_state[1:]]
            return d_earlier, [d_given, d_recalled, d_hidden]

        weights = [x for x in (weight, projection) if x is not None]
        backwards = [x.flip(0) for x in (d_outputs, given, recalled, *states)]
        d_start, found = _scan(retreat, d_last, backwards, weights)
        d_given, d_recalled, d_hidden = (x.flip(0) for x in found)
        d_projection = None
        if projection is not None:
            d_projection = _summed_products(d_hidden, ctx.cell.forward(given, recalled, states)[0])
        d_weight = _summed_products(d_recalled, states[0])
        return None, d_given, d_weight, d_recalled.sum((0, 1)), d_projection, *d_start


def _layer(
    cell: Cell, inputs: Tensor, start: _Tensors, weights: _Tensors, has_biases: bool
) -> _Tensors:
    """In one direction: the output at each position, and the last state. In 16 bits, the loop
    still computes in fp32, since its state must keep one type."""
    of_input, of_state, *rest = weights
    if not has_biases:
        rest = [of_state.new_zeros(of_state.shape[0])] * 2 + rest
    input_bias, state_bias, projection = [*rest, None][:3]
    given = functional.linear(inputs, of_input, input_bias).to(of_state.dtype)
    start = [x.to(of_state.dtype) for x in start]
    results: _Tensors = _Recurrence.apply(cell, given, of_state, state_bias, projection, *start)  # type: ignore[no-untyped-call]
    return results


def _network(
    cell: Cell,
    inputs: Tensor,
    start: Tensor | _Tensors,
    weights: _Tensors,
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    """After the cell, the arguments of torch.lstm, torch.gru and their like."""
    starts = list(zip(*([start] if isinstance(start, Tensor) else start), strict=True))
    each = len(weights) // len(starts)
    sequence = inputs.transpose(0, 1) if batch_first else inputs
    lasts: list[_Tensors] = []
    for layer in range(layers):
        if layer > 0:
            sequence = functional.dropout(sequence, dropout, training)
        outputs = []
        for flipped in ([], [0]) if bidirectional else ([],):
            i = len(lasts)
            own = weights[i * each : (i + 1) * each]
            output, *last = _layer(cell, sequence.flip(flipped), starts[i], own, has_biases)
            outputs.append(output.flip(flipped))
            lasts.append(last)
        sequence = torch.cat(outputs, 2)
    states = map(torch.stack, zip(*lasts, strict=True))
    return sequence.transpose(0, 1) if batch_first else sequence, *states


class RecurrentLoops(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch._pack_padded_sequence:
            raise Refusal(
                "the size of a packed sequence depends on the values in a tensor",
                "Give the layer the padded batch, and take each sample's output at its length: "
                "outputs[torch.arange(len(lengths)), lengths - 1]. That is right for one "
                "direction only: a bidirectional layer would read the padding first.",
                current_line(),
            )
        if func in CELLS:
            return _network(CELLS[func], *args)
        return func(*args, **(kwargs or {}))
