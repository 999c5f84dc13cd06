"""What torch.distributions lacks to be traced."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.nn import functional
from torch.overrides import TorchFunctionMode

# The draws behind Gamma, Beta, Dirichlet and Binomial do not tell the tracer their shapes.
_SHAPELESS = (
    "aten::_standard_gamma",
    "aten::_standard_gamma_grad",
    "aten::_sample_dirichlet",
    "aten::_dirichlet_grad",
    "aten::binomial",
)


def _shaped_like_the_first(first: Tensor, *_: object, **__: object) -> Tensor:
    return first.new_empty(first.shape)


for _name in _SHAPELESS:
    if not torch._C._dispatch_has_kernel_for_dispatch_key(_name, "Meta"):
        torch.library.register_fake(_name, _shaped_like_the_first)


class _AnyVariance(TorchFunctionMode):
    """gaussian_nll_loss has no switch for its check that no variance is negative."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is not functional.gaussian_nll_loss:
            return func(*args, **(kwargs or {}))
        with mock.patch.object(torch, "any", lambda _: False):
            return func(*args, **(kwargs or {}))


@contextmanager
def traceable_distributions() -> Iterator[None]:
    """The checks of arguments branch on values, but only to raise. The eager runs keep them."""
    never = property(lambda _: False, lambda *_: None)  # even with validate_args=True
    with (
        mock.patch.object(Distribution, "_validate_args", never),
        mock.patch.object(torch._C, "_infer_size", torch.broadcast_shapes),  # which takes symbols
        _AnyVariance(),
    ):
        yield
