"""Turns a step into compiled graphs, each with the sizes for which it was found to be right."""

from dataclasses import dataclass
from typing import Any

from dshost.export.batch import BATCH, Sizes
from dshost.export.checking import Runner, difference
from dshost.export.compiler import Compiled, compile_graph
from dshost.export.eager import run_eagerly
from dshost.export.processor import Processor
from dshost.export.program import Program
from dshost.export.purity import refuse_python_state
from dshost.export.refusal import Line, Refusal, line_of, line_that_raised, log, summary_of
from dshost.export.tracing import LARGEST, Trace, trace

_ANY_BATCH = "Use x.shape[0] as it is, with no int(), loop or condition on it."
_ANY_LENGTH = (
    "Use x.shape[1] as it is, with no int(), loop or condition on it. Or pad every sample to one "
    "length, and give sequences=[] to say that it never changes."
)


@dataclass
class Graph:
    program: Program
    compiled: Compiled
    ranges: dict[str, tuple[int, int]]
    splits: list[str]


def _advice(sizes: Sizes, example: Sizes) -> str:
    is_of_a_length = any(size != example[name] for name, size in sizes.items() if name != BATCH)
    return _ANY_LENGTH if is_of_a_length else _ANY_BATCH


def _describe(sizes: Sizes) -> str:
    lengths = [f"the {name} at {size}" for name, size in sizes.items() if name != BATCH]
    return " with ".join([f"a batch of {sizes[BATCH]}", *lengths])


def rehearse(program: Program) -> Trace:
    """Finds all that can be found without compiling, which takes minutes."""
    sizes = program.layout.sizes
    try:
        refuse_python_state(program)
    except Refusal:
        raise
    except Exception as error:
        raise Refusal(
            f"the {program.split} step fails in plain PyTorch ({summary_of(error)})",
            f"It was given {_describe(sizes)}, from the example.",
            line_that_raised(error),
        ) from error
    traced = trace(program, sizes)
    for name in sorted(program.layout.varying):
        least, most = traced.ranges[name]
        if least == most or (name == BATCH and least > 2):
            other = sizes | {name: 3 if sizes[name] == 2 else 2}
            line = next((x.line for x in traced.assumptions if not x.holds(other)), None)
            what = "batch size" if name == BATCH else name
            raise Refusal(
                f"this depends on the {what}, which must be free to change",
                _advice(other, sizes),
                line,
            )
    return traced


def _trials(traced: Trace, example: Sizes) -> list[tuple[Sizes, Line | None]]:
    """The example, a smaller batch, and for each assumption the nearest sizes that break it."""
    smaller = {name: max(traced.ranges[name][0], (size + 1) // 2) for name, size in example.items()}
    smaller[BATCH] = min(2 if example[BATCH] == 3 else 3, traced.ranges[BATCH][1])
    trials: list[tuple[Sizes, Line | None]] = [(example, None), (smaller, None)]
    for assumption in traced.assumptions:
        others = (
            example | {name: other}
            for name, size in example.items()
            for other in sorted(
                {2, 3} | {n + d for n in (size, *assumption.numbers()) for d in (-1, 0, 1)}
            )
            if traced.ranges[name][0] <= other <= min(traced.ranges[name][1], 4 * size + 64)
        )
        breaking = next((sizes for sizes in others if not assumption.holds(sizes)), None)
        if breaking is not None and all(breaking != sizes for sizes, _ in trials[2:]):
            trials.append((breaking, assumption.line))
    # Those that know their line first.
    return trials[:1] + trials[2:] + trials[1:2]


def _compile(program: Program, traced: Trace, sizes: Sizes, processor: Processor) -> Compiled:
    inputs = [weight.tensor.detach() for weight in program.weights] + program.arguments(sizes)
    try:
        return compile_graph(traced.graph, inputs, program.device, processor)
    except Exception as error:
        raise program.refusal(
            f"AOTInductor cannot compile the {program.split} step ({summary_of(error)})",
            "It needs a C++ compiler, and for a GPU the CUDA toolkit. --verbose shows the cause.",
        ) from error


def _insist(program: Program, run: Runner, sizes: Sizes, line: Line | None = None) -> None:
    advice = _advice(sizes, program.layout.sizes)
    try:
        problem = difference(program, run, sizes, run_eagerly(program, sizes))
    except Refusal:
        raise
    except Exception as error:
        problem = f"the step fails for {_describe(sizes)} ({summary_of(error)})"
        raise Refusal(problem, advice, line_that_raised(error)) from error
    if problem:
        raise Refusal(
            f"the compiled {program.split} step differs from PyTorch for {_describe(sizes)}: "
            + problem,
            advice if line else "Look for what a tracer cannot see, such as `x.data = ...`.",
            line or line_of(program.step.written_as),
        )


def _at_size_one(program: Program, run: Runner, sizes: Sizes) -> bool | None:
    """Whether the graph is right, or None if PyTorch itself fails, as a batch norm may."""
    before: Any = (program.metrics, program.predictions, program.gradients)
    try:
        eager = run_eagerly(program, sizes)
    except Exception as error:
        log.warning(
            "the %s step fails for %s, in PyTorch too (%s); dshost will refuse such a batch",
            *(program.split, _describe(sizes), summary_of(error)),
        )
        return None
    else:
        alike = before == (program.metrics, program.predictions, program.gradients)
        return alike and difference(program, run, sizes, eager) is None
    finally:
        program.metrics, program.predictions, program.gradients = before


def build(program: Program, traced: Trace, splits: list[str], processor: Processor) -> list[Graph]:
    example = program.layout.sizes
    ranges = dict(traced.ranges)
    trials = _trials(traced, example)
    compiled = _compile(program, traced, example, processor)
    run = compiled.load(program.device)
    for sizes, line in trials:
        _insist(program, run, sizes, line)
    for name, (_, most) in ranges.items():
        if most < LARGEST and name == BATCH:
            log.warning("the %s step takes batches of at most %d", program.split, most)

    # The tracer takes every size to be 2 or more. Most graphs are right for 1 all the same, but not
    # one that squeezes or broadcasts differently there.
    graphs = [Graph(program, compiled, ranges, splits)]
    for name in [name for name in example if ranges[name][0] == 2 < ranges[name][1]]:
        sizes = example | {name: 1}
        verdict = _at_size_one(program, run, sizes)
        if verdict:
            ranges[name] = 1, ranges[name][1]
        elif verdict is not None:
            log.info("compiling the %s step again, for %s", program.split, _describe(sizes))
            special = Program(**vars(program))
            its_trace = trace(special, sizes)
            its_code = _compile(special, its_trace, sizes, processor)
            _insist(special, its_code.load(program.device), sizes)
            graphs.append(Graph(special, its_code, its_trace.ranges, splits))
    return graphs
