"""Finds the state dict in a checkpoint, and writes it as safetensors."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from dshost.convert.inert import entries_of
from dshost.convert.torch_file import TorchFile, is_tensor

_USUAL_KEYS = ("state_dict", "model_state_dict", "model")


class ConversionError(Exception):
    pass


@contextmanager
def _failing_as(problem: str) -> Iterator[None]:
    """A damaged pickle can raise nearly anything."""
    try:
        yield
    except (ConversionError, OSError):
        raise
    except Exception as error:
        raise ConversionError(f"{problem}: {str(error) or type(error).__name__}") from error


def _is_state_dict(value: Any) -> bool:
    return any(map(is_tensor, entries_of(value).values()))


def _find_state_dict(path: Path, content: Any, key: str | None) -> dict[Any, Any]:
    entries = entries_of(content)
    if not entries:
        raise ConversionError(f"{path} holds no dict. Save model.state_dict(), not the model.")
    inner = [
        name
        for name, value in entries.items()
        if _is_state_dict(value) and not str(name).endswith("_extra_state")
    ]
    usual = next((name for name in _USUAL_KEYS if name in inner), None)
    if (key or usual) in inner:
        return entries_of(entries[key or usual])
    if key is None and not inner and _is_state_dict(entries):
        return entries
    advice = (
        f"Choose with --key: {', '.join(map(str, inner))}." if inner else "It has no such dicts."
    )
    raise ConversionError(f"{path} has no weights under '{key or _USUAL_KEYS[0]}'. {advice}")


def _write(tensors: dict[str, Tensor], output: Path) -> None:
    with tempfile.TemporaryDirectory(dir=output.parent, prefix=".convert-") as scratch:
        written, ordinary = Path(scratch, "whole"), Path(scratch, "ordinary")
        with _failing_as(f"cannot write {output}"):
            save_file(tensors, written, {"format": "pt"})
        # safetensors makes it private; take the mode that the user's umask gives.
        ordinary.touch()
        written.chmod(ordinary.stat().st_mode)
        written.replace(output)


def convert(path: Path, output: Path, key: str | None = None, prefix: str = "") -> list[str]:
    """Returns the names of the state dict's entries that were left out."""
    if path.is_dir():
        raise ConversionError(
            f"{path} is a folder. If it is a sharded checkpoint, first make one file of it: with "
            "`python -m lightning.pytorch.utilities.consolidate_checkpoint` for FSDP, or with "
            "its zero_to_fp32.py for DeepSpeed."
        )
    if not path.is_file():
        raise ConversionError(f"{path} is not a file.")
    if output.suffix != ".safetensors":
        raise ConversionError(f"the output, {output}, must end in .safetensors.")
    tensors, left_out = {}, []
    with (
        path.open("rb") as file,
        _failing_as(f"{path} is damaged, or was not written by torch.save"),
    ):
        saved = TorchFile(file)
        entries = _find_state_dict(path, saved.content, key)
        for saved_name, value in entries.items():
            # torch.compile's wrapper adds to the names. Tied weights are stored once under each.
            name = str(saved_name).replace("_orig_mod.", "")
            if not (is_tensor(value) and name.startswith(prefix)):
                left_out.append(str(saved_name))
                continue
            with _failing_as(f"cannot read '{saved_name}' from {path}"):
                tensor = saved.tensor(value).clone(memory_format=torch.contiguous_format)
            tensors[name.removeprefix(prefix)] = tensor
    if not tensors:
        raise ConversionError(f"no name begins with '{prefix}'; one is '{next(iter(entries))}'.")
    _write(tensors, output)
    return left_out
