"""Records a step, backward pass included, as one graph whose batch size and lengths may change."""

import builtins
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import sympy  # type: ignore[import-untyped]
import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._export.utils import _compiling_state_context
from torch._subclasses import fake_tensor
from torch.export._trace import _ignore_backend_decomps
from torch.fx import GraphModule
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental.proxy_tensor import make_fx

from dshost.export.batch import Sizes
from dshost.export.distributions import traceable_distributions
from dshost.export.program import Program
from dshost.export.recurrent import RecurrentLoops
from dshost.export.refusal import Line, Refusal, current_line, line_that_raised, summary_of
from dshost.export.weights import attributes_kept

LARGEST = 2**31 - 1  # stands for no limit on a size

_DATA_DEPENDENT = (
    symbolic_shapes.GuardOnDataDependentSymNode,
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
)


@dataclass
class Assumption:
    """Something that the tracer took to hold of the sizes, because it does of the example's."""

    condition: Any
    symbols: dict[str, sympy.Symbol]
    line: Line | None

    def holds(self, sizes: Sizes) -> bool:
        values = {symbol: sympy.Integer(sizes[name]) for name, symbol in self.symbols.items()}
        return bool(self.condition.xreplace(values) != sympy.false)

    def numbers(self) -> set[int]:
        return {int(number) for number in self.condition.atoms(sympy.Integer)}


@dataclass
class Trace:
    graph: GraphModule
    ranges: dict[str, tuple[int, int]]  # the least and the greatest of each size
    assumptions: list[Assumption]


class _Guards(list[Any]):
    """A ShapeEnv's guards, each with the user's line that caused it."""

    def __init__(self) -> None:
        self.lines: dict[Any, Line | None] = {}

    def append(self, guard: Any) -> None:
        super().append(guard)
        self.lines.setdefault(guard.expr, current_line())


@contextmanager
def _symbolic_len() -> Iterator[None]:
    """len(x) must return an int, which would fix the batch size; x.shape[0] need not."""
    length = builtins.len

    def symbolic(value: Any) -> Any:
        is_fake = type(value) is fake_tensor.FakeTensor and value.dim() > 0
        return value.shape[0] if is_fake else length(value)

    with mock.patch.object(builtins, "len", symbolic):
        yield


def _record(program: Program, mode: fake_tensor.FakeTensorMode, inputs: list[Tensor]) -> Any:
    def step(*tensors: Tensor) -> tuple[Tensor, ...]:
        with _symbolic_len(), traceable_distributions(), RecurrentLoops():
            return program(*tensors)

    try:
        # As in torch.export: which back end runs a convolution is left to the time of the run.
        with (
            attributes_kept(program.model),
            _ignore_backend_decomps(),
            _compiling_state_context(),
            enable_python_dispatcher(),
            mode,
        ):
            return make_fx(step)(*inputs)
    except Refusal:
        raise
    except _DATA_DEPENDENT as error:
        raise Refusal(
            "what happens here depends on the values in a tensor, and a graph holds only one path",
            "Compute both ways and choose with torch.where or torch.clamp, and keep numbers in "
            "tensors.",
            line_that_raised(error),
        ) from error
    except Exception as error:
        raise Refusal(
            f"this cannot be traced ({summary_of(error)})",
            "Use only PyTorch's operations on tensors: no NumPy, and no code of other libraries.",
            line_that_raised(error),
        ) from error


def _refuse_escaped_weights(program: Program, graph: GraphModule) -> None:
    homes = {weight.tensor.untyped_storage().data_ptr(): weight for weight in program.weights}
    for node in graph.graph.find_nodes(op="get_attr"):
        constant = getattr(graph, node.target)
        address = constant.untyped_storage().data_ptr() if isinstance(constant, Tensor) else 0
        if address and address in homes:
            raise program.refusal(
                f"the step reaches '{homes[address].names[0]}' through a reference kept outside "
                "its module, so it would always see the initial values",
                "Read it from the module in each step, as self.parameters() does.",
            )


def trace(program: Program, sizes: Sizes) -> Trace:
    """A size of one is fixed in the graph."""
    shapes = symbolic_shapes.ShapeEnv(duck_shape=False)
    guards = shapes.guards = _Guards()
    mode = fake_tensor.FakeTensorMode(shape_env=shapes, allow_non_fake_inputs=True)
    symbols = {
        name: shapes.create_symbol(
            size, ConstantSource(f"size{i}"), symbolic_shapes.DimDynamic.DYNAMIC
        )
        for i, (name, size) in enumerate(sizes.items())
    }
    dimensions = {name: shapes.create_symintnode(symbols[name], hint=sizes[name]) for name in sizes}

    def like(tensor: Tensor, shape: Any, trained: bool = False) -> Tensor:
        shape = [dimensions[size] if isinstance(size, str) else size for size in shape]
        with mode:
            return torch.empty(shape, dtype=tensor.dtype, device=tensor.device).requires_grad_(
                trained
            )

    layout = program.layout
    inputs = [like(x.tensor, x.tensor.shape, x.trained) for x in program.weights]
    inputs += [like(x, layout.shape(name)) for name, x in layout.example.items()]
    inputs += [like(x, x.shape) for x in program.arguments(sizes)[len(layout.example) :]]
    graph = _record(program, mode, inputs)
    _refuse_escaped_weights(program, graph)
    for node in graph.graph.find_nodes(op="placeholder"):
        node.meta["val"].requires_grad_(False)

    ranges = {}
    for name, symbol in symbols.items():
        bounds = shapes.bound_sympy(shapes.replace(symbol))
        ranges[name] = int(bounds.lower), int(min(bounds.upper, LARGEST))
    return Trace(graph, ranges, [Assumption(x, symbols, line) for x, line in guards.lines.items()])
