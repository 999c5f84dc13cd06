"""Compiles a PyTorch model into a .pt2 file that dshost trains without Python."""

from typing import TYPE_CHECKING

from dshost.export.refusal import Refusal

if TYPE_CHECKING:
    from dshost.export.exporter import export

__all__ = ["Refusal", "export"]


def __getattr__(name: str) -> object:
    # On first use, so that `dshost-export --help` neither needs PyTorch nor waits for it.
    if name != "export":
        raise AttributeError(name)
    from dshost.export.exporter import export

    return export
