"""Reads a checkpoint without running any code that it names."""

import pickle
import tempfile
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

_USUAL_KEYS = ("state_dict", "model_state_dict", "model")


class ConversionError(Exception):
    pass


class _Skipped:
    """Is built in place of any object that is no tensor, such as a hyperparameter."""

    def __new__(cls, *_: object, **__: object) -> "_Skipped":
        return super().__new__(cls)

    def __setstate__(self, _: object) -> None:
        pass


def _load(path: Path) -> Any:
    is_zip = zipfile.is_zipfile(path)  # as all are since PyTorch 1.6
    try:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if is_zip else []
        with torch.serialization.safe_globals([(type("_", (_Skipped,), {}), x) for x in names]):
            return torch.load(path, "cpu", weights_only=True, mmap=is_zip)
    except (pickle.UnpicklingError, RuntimeError, ValueError, EOFError, LookupError) as error:
        raise ConversionError(
            f"{path} is damaged, is no file of torch.save, or cannot be read without running code. "
            "If you trust it, load it in Python and save model.state_dict() alone."
        ) from error


def _is_state_dict(value: Any) -> bool:
    return isinstance(value, Mapping) and any(isinstance(x, Tensor) for x in value.values())


def _find_state_dict(path: Path, content: Any, key: str | None) -> Mapping[str, Any]:
    if not isinstance(content, Mapping):
        raise ConversionError(f"{path} holds no dict. Save model.state_dict(), not the model.")
    inner = [name for name, value in content.items() if _is_state_dict(value)]
    usual = next((name for name in _USUAL_KEYS if name in inner), None)
    if (key or usual) in inner:
        found: Mapping[str, Any] = content[key or usual]
        return found
    if key is None and not inner and _is_state_dict(content):
        return content
    advice = (
        f"Choose with --key: {', '.join(map(str, inner))}." if inner else "It has no such dicts."
    )
    raise ConversionError(f"{path} has no weights under '{key or _USUAL_KEYS[0]}'. {advice}")


def convert(path: Path, output: Path, key: str | None = None, prefix: str = "") -> list[str]:
    """Returns the names of the state dict's entries that were left out."""
    if not path.is_file():
        raise ConversionError(f"{path} is not a file.")
    if output.suffix != ".safetensors":
        raise ConversionError(f"the output, {output}, must end in .safetensors.")
    entries = _find_state_dict(path, _load(path), key)
    # torch.compile's wrapper adds to the names. Tied weights are stored once under each.
    names = {name: str(name).replace("_orig_mod.", "") for name in entries}
    kept = {
        name
        for name, x in entries.items()
        if isinstance(x, Tensor) and names[name].startswith(prefix)
    }
    if not kept:
        raise ConversionError(f"no name begins with '{prefix}'; one is '{next(iter(entries))}'.")
    tensors = {
        names[name].removeprefix(prefix): entries[name].detach().to_dense().contiguous().clone()
        for name in kept
    }
    with tempfile.TemporaryDirectory(dir=output.parent, prefix=".convert-") as scratch:
        written, ordinary = Path(scratch, "whole"), Path(scratch, "ordinary")
        save_file(tensors, written, {"format": "pt"})
        # safetensors makes it private; take the mode that the user's umask gives.
        ordinary.touch()
        written.chmod(ordinary.stat().st_mode)
        written.replace(output)
    return [str(name) for name in entries if name not in kept]
