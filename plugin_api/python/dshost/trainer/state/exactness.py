"""Finds what keeps a Python model's run from repeating and resuming bit for bit."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from torch import nn

from dshost.trainer.context import Context
from dshost.trainer.patching import patched

# LibTorch's warnings about determinism begin with the operation's name.
_COMPLAINT = (
    r"(.+?) (does not have a deterministic implementation|defaults to a non-deterministic algo)"
)


@contextmanager
def noting_inexact_operations(run: Context) -> Iterator[None]:
    """A call from Python turns its warnings into Python's, so the accelerator never sees them."""
    show, noted = warnings.showwarning, set()

    def note(message: Warning | str, *details: Any, **keywords: Any) -> None:
        complaint = re.match(_COMPLAINT, str(message))
        if complaint is None:
            show(message, *details, **keywords)
        elif (operation := complaint[1]) not in noted:
            noted.add(operation)
            run.rank.note_inexact(operation)
            run.rank.warn(
                f"{operation} has no deterministic kernel, so this run will not repeat or resume "
                "bit for bit"
            )

    # Also if the script ignores warnings, or an earlier run has had this one.
    warnings.filterwarnings("always", _COMPLAINT, UserWarning)
    own_filter = warnings.filters[0]
    try:
        with patched(warnings, showwarning=note):
            yield
    finally:
        with suppress(ValueError):  # the script has reset the filters
            warnings.filters.remove(own_filter)  # type: ignore[attr-defined]


def note_recurrent_dropout(run: Context) -> None:
    """cuDNN draws it from a generator of its own, whose state cannot be read."""
    for name, part in run.module.named_modules() if run.place.device != "cpu" else ():
        if isinstance(part, nn.RNNBase) and part.dropout > 0 and part.num_layers > 1:
            run.rank.note_inexact(f"cuDNN's dropout in {name}")
            run.warn_once(
                f"cuDNN's dropout in {name} cannot be saved, so this run will not resume bit for "
                "bit. Single layers with nn.Dropout between them would"
            )
