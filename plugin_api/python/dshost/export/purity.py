"""Refuses a step that keeps state in Python: compiled, it would repeat its first call for ever."""

import inspect
import random
import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dshost.export.eager import Outcome, run_eagerly, run_leaving_attributes
from dshost.export.program import Program
from dshost.export.refusal import Line, Refusal, is_users, line_of
from dshost.export.weights import attributes_kept

_DEPTH = 3  # how far to look into containers and the user's own objects
_PYTORCHS = {*vars(nn.Module()), "_trainer"}


def _mark(value: Any, depth: int = _DEPTH) -> Any:
    """Something to compare with a later mark of the same place."""
    if isinstance(value, Tensor):
        return id(value), value._version
    if isinstance(value, int | float | str | bytes | None):
        return repr(value)
    if isinstance(value, random.Random):
        return value.getstate()
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    if isinstance(value, torch.Generator):
        return value.get_state().tolist()
    if depth > 0 and isinstance(value, list | tuple | set | deque | dict):
        items = value.values() if isinstance(value, dict) else value
        return [_mark(item, depth - 1) for item in items]
    file = getattr(sys.modules.get(type(value).__module__), "__file__", None)
    if depth > 0 and file and is_users(file) and not isinstance(value, nn.Module):
        return _mark(getattr(value, "__dict__", None), depth - 1)
    return id(value)


@dataclass
class _Table:
    """Variables that outlive a step."""

    prefix: str
    values: dict[str, Any]
    skipped: set[str]
    module: nn.Module | None = None

    def marks(self) -> dict[str, Any]:
        return {key: _mark(x) for key, x in self.values.items() if key not in self.skipped}


def _tables(program: Program) -> list[_Table]:
    tables = []
    functions = [program.step.written_as]
    for name, module in program.model.named_modules():
        prefix = f"self.{name}." if name else "self."
        persistent = module._buffers.keys() - module._non_persistent_buffers_set
        tables.append(_Table(prefix, vars(module), _PYTORCHS, module))
        tables.append(_Table(prefix, module._buffers, persistent))
        functions.append(module.forward)
    scopes = (getattr(inspect.unwrap(function), "__globals__", {}) for function in functions)
    for scope in {id(scope): scope for scope in scopes}.values():
        if is_users(scope.get("__file__") or "<none>"):
            tables.append(_Table("the global ", scope, {"__builtins__", "__warningregistry__"}))
    return tables


def _line_that_changes(program: Program, mark: Callable[[], Any]) -> Line | None:
    """Runs the step again, and looks after each of the user's lines."""
    before = mark()
    running: list[Line] = []  # for each open call
    culprits: list[Line] = []

    def follow(frame: FrameType, event: str, _: Any) -> Any:
        if culprits or not is_users(frame.f_code.co_filename):
            return None
        if running and mark() != before:
            culprits.append(running[-1])
        if event != "call":
            running.pop()
        if event != "return":
            running.append(Line(frame.f_code.co_filename, frame.f_lineno))
        return follow

    debugger = sys.gettrace()
    sys.settrace(follow)
    try:
        run_eagerly(program, program.layout.sizes)
    finally:
        sys.settrace(debugger)
    return culprits[0] if culprits else line_of(program.step.written_as)


def _same(a: Outcome, b: Outcome) -> bool:
    return torch.allclose(a.outputs[0], b.outputs[0], equal_nan=True)


def _is_scratch(program: Program, table: _Table, key: str, first: Outcome) -> bool:
    """Whether every step writes it before reading it, as pruning does a layer's weight."""
    with attributes_kept(program.model), suppress(Exception):
        run_leaving_attributes(program, program.layout.sizes)
        second = run_leaving_attributes(program, program.layout.sizes)
        written = table.values.pop(key)
        third = run_leaving_attributes(program, program.layout.sizes)
        return table.values[key] is not written and _same(first, second) and _same(first, third)
    return False


def _generators() -> Any:
    return random.getstate(), [np.asarray(part).tolist() for part in np.random.get_state()]


def refuse_python_state(program: Program) -> None:
    tables = _tables(program)
    generators = _generators()
    with attributes_kept(program.model):
        program.set_mode()  # a model's own eval() may set attributes, and that is no step's doing
        before = [table.marks() for table in tables]
        # Alive, so that no later value takes the id of an earlier one.
        held = [dict(table.values) for table in tables]
        first = run_leaving_attributes(program, program.layout.sizes)
        after = [table.marks() for table in tables]
    del held

    if _generators() != generators:
        raise Refusal(
            "the step draws from Python's or NumPy's generator, so one draw would serve all steps",
            "Draw with torch.rand or the like, and choose with torch.where.",
            _line_that_changes(program, _generators),
        )
    changed = [
        (table, key)
        for table, old, new in zip(tables, before, after, strict=True)
        for key in new
        if old.get(key) != new[key]
    ]
    for table, key in changed:
        if table.module is not None and _is_scratch(program, table, key, first):
            continue
        is_metric = any(c.__module__.startswith("torchmetrics") for c in type(table.module).__mro__)
        raise Refusal(
            f"the step changes {table.prefix}{key}, but Python does not run during training",
            "In place of a torchmetrics object, log the batch's mean as a tensor."
            if is_metric
            else "Keep state in a persistent buffer, log values with self.log or in the loss "
            "function's dict, and fill caches before exporting.",
            _line_that_changes(program, lambda: _mark(table.values.get(key))),  # noqa: B023
        )
    # State may hide where the tables do not look: in a closure, a class or a library.
    if not _same(first, run_eagerly(program, program.layout.sizes)):
        raise program.refusal(
            "the step gives another result when it is repeated, so it keeps state in Python",
            "Keep state in a persistent buffer, and draw with PyTorch's default generator.",
        )
    for weight, value in zip(program.weights, first.weights, strict=True):
        if weight.trained and not torch.equal(weight.tensor, value):
            raise Refusal(
                f"the step changes the trained parameter '{weight.names[0]}' in place",
                "Constrain a copy in forward, as torch.nn.utils.parametrize does.",
                _line_that_changes(program, lambda: weight.tensor.sum().item()),  # noqa: B023
            )
