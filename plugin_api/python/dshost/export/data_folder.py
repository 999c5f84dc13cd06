"""The folder that --data names: an export replaces what earlier ones wrote there, and no more."""

import tempfile
from collections.abc import Callable, Collection
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from dshost.export.refusal import Refusal, log
from dshost.export.source import SPLITS

_MARK = "dshost-export"  # in a file's metadata, with the split that it was written as


def _is_exported(path: Path) -> bool:
    try:
        with safe_open(path, "pt") as file:
            return not path.is_symlink() and (file.metadata() or {}).get(_MARK) == path.stem
    except (SafetensorError, OSError):
        return False


def _refuse_foreign_data(folder: Path) -> None:
    for split in SPLITS:
        file = folder / f"{split}.safetensors"
        foreign = [x.parent for x in (folder / split).glob("*.npy") if not x.name.startswith(".")]
        if (file.is_symlink() or file.exists()) and not _is_exported(file):
            foreign.append(file)
        if foreign:
            raise Refusal(
                f"dshost would take {foreign[0]} for the {split} data, and no earlier export "
                "wrote it",
                "Move it away or delete it, or name another folder with --data.",
            )


def replace_splits(
    folder: Path, splits: Collection[str], read: Callable[[str, Path], dict[str, Tensor]]
) -> None:
    """Changes nothing until all are read. `read` is given a folder for its own files."""
    _refuse_foreign_data(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".export-") as staging:
        ordinary = Path(staging, "ordinary")
        ordinary.touch()
        for split in splits:
            with tempfile.TemporaryDirectory(dir=staging) as scratch:
                tensors = read(split, Path(scratch))
                save_file(tensors, Path(staging, split), {_MARK: split})
                log.info("wrote %d %s samples", len(next(iter(tensors.values()))), split)
            # safetensors makes it private; take the mode that the user's umask gives.
            Path(staging, split).chmod(ordinary.stat().st_mode)
        _refuse_foreign_data(folder)  # the reading may have taken hours
        for split in SPLITS:
            file = folder / f"{split}.safetensors"
            if split in splits:
                Path(staging, split).replace(file)
            elif file.exists():
                file.unlink()
                log.info("removed %s, which an earlier export wrote", file)
