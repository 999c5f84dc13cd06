"""Compiles a traced step with AOTInductor. All that reaches into Inductor is in this file."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch._inductor
import torch.utils.deterministic
from torch import Tensor
from torch._inductor import cpp_builder, cpu_vec_isa, decomposition, ir, lowering
from torch._inductor.codegen.cpp import KernelGroup
from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu
from torch.fx import GraphModule
from torchgen.aoti.fallback_ops import inductor_fallback_ops  # type: ignore[import-untyped]

from dshost.export.processor import Processor

aten = torch.ops.aten

_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default)
_ATTENTION = (
    aten._scaled_dot_product_flash_attention_for_cpu.default,
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default,
)

_MEAN = 1  # among ATen's reductions

_OPTIONS = {
    "aot_inductor.package": True,
    "aot_inductor.embed_kernel_binary": True,  # one file, which can be deleted once it is loaded
    "cpp.dynamic_threads": True,  # --threads decides, not the exporting machine
    "cpp.threads": 8,
    "fallback_random": True,  # dropout draws as in eager PyTorch, so it can be checked
    "pattern_matcher": False,  # its fusions are for inference, and cost more than all the rest
    "keep_output_stride": True,
}
# Draws must keep their order too.
_IN_ORDER = {"reorder_for_locality": False, "reorder_for_peak_memory": False}


_PARALLEL_REGION = """\
#ifndef DSHOST_PARALLEL_REGION
#define DSHOST_PARALLEL_REGION
#include <omp.h>
extern "C" void __real_GOMP_parallel(void (*)(void*), void*, unsigned, unsigned);
extern "C" __attribute__((visibility("hidden"))) void __wrap_GOMP_parallel(
    void (*region)(void*), void* data, unsigned threads, unsigned flags) {
  if (omp_get_max_threads() == 1 && !omp_in_parallel()) return region(data);
  __real_GOMP_parallel(region, data, threads, flags);
}
#endif
"""


@dataclass
class Compiled:
    library: Path
    files: list[Path]  # the library, and the list of operators that it calls by name

    def load(self, device: str) -> Any:
        """Gives a function from a list of tensors to a list of tensors."""
        runners: Any = torch._C._aoti
        if device == "cpu":
            return runners.AOTIModelContainerRunnerCpu(str(self.library), 1).run
        return runners.AOTIModelContainerRunnerCuda(str(self.library), 1, device).run


def _by_name(operator: Any) -> Any:
    # The caller and the callee disagree on the number of arguments unless all are spelled out.
    defaults = {x.name: x.default_value for x in operator._schema.arguments if x.kwarg_only}
    return partial(lowering.fallback_handler(operator, add_to_fallback_set=False), **defaults)


@contextmanager
def _through_the_dispatcher() -> Iterator[None]:
    """Inductor's C shims call ATen's CPU kernels directly, past those that the `cpu` plugin puts in
    their place. An operator that has no shim is called through the dispatcher."""
    products = {op: _by_name(op) for op in _PRODUCTS}
    with mock.patch.dict(lowering.lowerings, products), mock.patch.dict(inductor_fallback_ops):
        for op in (*_PRODUCTS, *_ATTENTION):
            inductor_fallback_ops.pop(str(op), None)
        yield


def _nll_loss_backward(
    gradient: Tensor,
    scores: Tensor,
    labels: Tensor,
    class_weights: Tensor | None,
    reduction: int,
    ignored: int,
    total_weight: Tensor,
) -> Tensor:
    """A comparison fuses with what follows. Inductor's own form scatters into zeros, which without
    atomics takes a call to ATen and a pass over all the scores."""
    labels = labels.unsqueeze(-1)
    chosen = (torch.arange(scores.size(-1), device=labels.device) == labels) & (labels != ignored)
    gradient = gradient / total_weight if reduction == _MEAN else gradient.unsqueeze(-1)
    return torch.where(chosen, -gradient * (1 if class_weights is None else class_weights), 0)


@contextmanager
def _without_atomic_sums() -> Iterator[None]:
    """Threads that add into one place round differently each time, and resume must be exact."""
    before = torch.get_deterministic_debug_mode()
    fills = torch.utils.deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]
    torch.set_deterministic_debug_mode("warn")
    torch._C._set_deterministic_fill_uninitialized_memory(False)
    embedding = aten.embedding_dense_backward.default
    try:
        with (
            mock.patch.dict(
                decomposition.decompositions, {aten.nll_loss_backward.default: _nll_loss_backward}
            ),
            mock.patch.dict(lowering.lowerings, {embedding: lowering.fallback_handler(embedding)}),
        ):
            del decomposition.decompositions[embedding]
            yield
    finally:
        torch.set_deterministic_debug_mode(before)
        torch._C._set_deterministic_fill_uninitialized_memory(fills)


@contextmanager
def _without_teams_of_one() -> Iterator[None]:
    """GNU OpenMP makes a system call at every barrier, even for a team of one thread. With no team
    at all, the same code makes none."""
    source_of = KernelGroup.codegen_group
    flags_of = cpp_builder._get_optimization_cflags

    def source(*arguments: Any, **options: Any) -> str:
        kernel = source_of(*arguments, **options)
        return kernel and _PARALLEL_REGION + kernel

    def flags(*arguments: Any, **options: Any) -> tuple[list[str], list[str]]:
        compiling, linking = flags_of(*arguments, **options)
        return compiling, [*linking, "Wl,--wrap=GOMP_parallel"]

    with (
        mock.patch.object(KernelGroup, "codegen_group", source),
        mock.patch.object(cpp_builder, "_get_optimization_cflags", flags),
    ):
        yield


@contextmanager
def _with_loops_that_write() -> Iterator[None]:
    """Inductor's C++ needs a variable for each tensor that a loop carries, but declares none for
    those that the loop changes in place, as a scan does its outputs."""
    generate: Any = CppWrapperCpu.codegen_while_loop

    def complete(wrapper: Any, loop: Any, *arguments: Any) -> None:
        declared = {output.indices[0][1]: output for output in loop.outputs}
        outputs = [
            declared.get(i) or ir.Buffer(name=f"{loop.get_name()}_carried{i}", layout=loop.layout)
            for i in range(len(loop.carried_inputs))
        ]
        with mock.patch.object(loop, "outputs", outputs):
            generate(wrapper, loop, *arguments)

    with mock.patch.object(CppWrapperCpu, "codegen_while_loop", complete):
        yield


def _expand(tensor: Any, sizes: Any, **_: Any) -> Any:
    """Inductor cannot take a view of a constant that it has expanded, as Beta(x, 2.0) does."""
    if isinstance(tensor, ir.Constant):
        tensor = lowering._full(tensor.value, tensor.device, tensor.dtype, [])
    return lowering.expand(tensor, sizes)


@contextmanager
def _built_for(processor: Processor) -> Iterator[None]:
    """Inductor would use all that this very processor has, and link LibTorch's CUDA half."""
    native = cpp_builder._get_optimization_cflags
    all_libraries = cpp_builder._get_torch_related_args

    def flags(*arguments: Any, **options: Any) -> tuple[list[str], list[str]]:
        compiling, linking = native(*arguments, **options)
        march = f"march={processor.architecture}"
        portable = [march if flag == "march=native" else flag for flag in compiling]
        return portable, linking

    def libraries(*arguments: Any, **options: Any) -> tuple[list[str], list[str], list[str]]:
        includes, folders, names = all_libraries(*arguments, **options)
        return includes, folders, [name for name in names if name != "torch"]

    vectors = {"x86-64-v2": [], "x86-64-v3": ["avx2"], "x86-64-v4": ["avx512"]}
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(cpp_builder, "_get_optimization_cflags", flags))
        stack.enter_context(mock.patch.object(cpp_builder, "_get_torch_related_args", libraries))
        if (names := vectors.get(processor.architecture)) is not None:
            usable = [isa for isa in cpu_vec_isa.supported_vec_isa_list if str(isa) in names]
            stack.enter_context(
                mock.patch.object(cpu_vec_isa, "valid_vec_isa_list", lambda: usable)
            )
        yield


@contextmanager
def _quiet() -> Iterator[None]:
    """Inductor warns of each call through the dispatcher, of having no GPU, and of its own code."""
    with ExitStack() as stack, warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        for name in ("torch._inductor.ir", "torch.utils.cpp_extension"):
            stack.enter_context(mock.patch.object(logging.getLogger(name), "disabled", True))
        yield


def _draws(graph: GraphModule) -> bool:
    tags = (getattr(node.target, "tags", ()) for node in graph.graph.nodes)
    return any(torch.Tag.nondeterministic_seeded in each for each in tags)


def compile_graph(
    graph: GraphModule, inputs: Sequence[Tensor], device: str, processor: Processor
) -> Compiled:
    options = _OPTIONS | (_IN_ORDER if _draws(graph) else {})
    # A mask is drawn in the order of the input's memory.
    layouts = {aten.native_dropout.default: lowering.constrain_to_fx_strides}
    with ExitStack() as stack:
        for context in (_built_for(processor), _without_atomic_sums(), _quiet(), torch.no_grad()):
            stack.enter_context(context)
        stack.enter_context(mock.patch.dict(lowering.lowerings, {aten.expand.default: _expand}))
        stack.enter_context(_with_loops_that_write())
        stack.enter_context(mock.patch.dict(lowering._maybe_layout_constraints, layouts))
        if device == "cpu":
            stack.enter_context(_through_the_dispatcher())
            stack.enter_context(_without_teams_of_one())
        written = torch._inductor.aot_compile(graph, tuple(inputs), options=options)
    assert isinstance(written, list)
    paths = [Path(file) for file in written if isinstance(file, str)]
    library = next(path for path in paths if path.suffix == ".so")
    return Compiled(library, [path for path in paths if path.suffix in (".so", ".json")])
