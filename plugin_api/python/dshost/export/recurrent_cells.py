"""What a recurrent layer does at one position, apart from its matrix multiplications.

`given` is the input's share of the gates, and `recalled` the hidden state's. `d_x` is x's gradient.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_State = Sequence[Tensor]  # the hidden state, and an LSTM's memory
_Gradients = tuple[Tensor, Tensor, Sequence[Tensor | int]]  # of given, recalled and the state


@dataclass
class Cell:
    forward: Callable[[Tensor, Tensor, _State], _State]
    backward: Callable[[Tensor, Tensor, _State, _State], _Gradients]  # also takes d_next_state


def _lstm_gates(given: Tensor, recalled: Tensor) -> tuple[Tensor, ...]:
    admit, keep, candidate, emit = (given + recalled).chunk(4, -1)
    return admit.sigmoid(), keep.sigmoid(), candidate.tanh(), emit.sigmoid()


def _lstm(given: Tensor, recalled: Tensor, state: _State) -> _State:
    admit, keep, candidate, emit = _lstm_gates(given, recalled)
    memory = keep * state[1] + admit * candidate
    return emit * memory.tanh(), memory


def _lstm_backward(given: Tensor, recalled: Tensor, state: _State, d_next: _State) -> _Gradients:
    admit, keep, candidate, emit = _lstm_gates(given, recalled)
    squashed = (keep * state[1] + admit * candidate).tanh()
    d_memory = d_next[1] + d_next[0] * emit * (1 - squashed * squashed)
    d_admit = d_memory * candidate * admit * (1 - admit)
    d_keep = d_memory * state[1] * keep * (1 - keep)
    d_candidate = d_memory * admit * (1 - candidate * candidate)
    d_emit = d_next[0] * squashed * emit * (1 - emit)
    d_gates = torch.cat([d_admit, d_keep, d_candidate, d_emit], -1)
    return d_gates, d_gates, (0, d_memory * keep)


def _gru_gates(given: Tensor, recalled: Tensor) -> tuple[Tensor, ...]:
    reset, keep, _ = (given + recalled).sigmoid().chunk(3, -1)
    return reset, keep, (given.chunk(3, -1)[2] + reset * recalled.chunk(3, -1)[2]).tanh()


def _gru(given: Tensor, recalled: Tensor, state: _State) -> _State:
    _, keep, candidate = _gru_gates(given, recalled)
    return [candidate + keep * (state[0] - candidate)]


def _gru_backward(given: Tensor, recalled: Tensor, state: _State, d_next: _State) -> _Gradients:
    reset, keep, candidate = _gru_gates(given, recalled)
    d_candidate = d_next[0] * (1 - keep) * (1 - candidate * candidate)
    d_reset = d_candidate * recalled.chunk(3, -1)[2] * reset * (1 - reset)
    d_keep = d_next[0] * (state[0] - candidate) * keep * (1 - keep)
    d_given = torch.cat([d_reset, d_keep, d_candidate], -1)
    return d_given, torch.cat([d_reset, d_keep, d_candidate * reset], -1), [d_next[0] * keep]


def _elman(activate: Callable[[Tensor], Tensor], slope: Callable[[Tensor], Tensor]) -> Cell:
    """The slope is a function of the activation's output."""

    def backward(given: Tensor, recalled: Tensor, _: _State, d_next: _State) -> _Gradients:
        d_sum = d_next[0] * slope(activate(given + recalled))
        return d_sum, d_sum, [0]

    return Cell(lambda given, recalled, _: [activate(given + recalled)], backward)


CELLS: dict[Any, Cell] = {
    torch.lstm: Cell(_lstm, _lstm_backward),
    torch.gru: Cell(_gru, _gru_backward),
    torch.rnn_tanh: _elman(torch.tanh, lambda output: 1 - output * output),
    torch.rnn_relu: _elman(torch.relu, lambda output: output > 0),
}
