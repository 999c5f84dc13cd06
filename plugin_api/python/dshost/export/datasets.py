"""Writes data loaders out for the `tensors` plugin, through the disk, so that any size will do."""

import math
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.utils import data

from dshost.export.batch import tensors_of
from dshost.export.refusal import Refusal, log
from dshost.export.source import SPLITS, Settings

_MOST_UNCOUNTED_BATCHES = 100_000


def _ending(split: str, loader: Any) -> Iterator[Any]:
    """The loader's batches. One without a length may be endless, and would fill the disk."""
    try:
        most = max(len(loader), _MOST_UNCOUNTED_BATCHES)
    except TypeError:
        most = _MOST_UNCOUNTED_BATCHES
    for count, batch in enumerate(loader):
        if count == most:
            raise Refusal(
                f"the {split} loader has not ended after {most:,} batches",
                "Cut an endless data set to one epoch, or give a long one a __len__.",
            )
        yield batch


def _indices(loader: Any) -> list[int] | None:
    """The samples of an epoch, if the loader only batches and perhaps shuffles them."""
    if (
        not isinstance(loader, data.DataLoader)
        or type(loader).__iter__ is not data.DataLoader.__iter__
        or type(loader.batch_sampler) is not data.BatchSampler
    ):
        return None
    sampler: Any = loader.batch_sampler.sampler
    if type(sampler) in (list, range):
        return [int(index) for index in sampler]
    if type(sampler) is data.SubsetRandomSampler:
        return [int(index) for index in sampler.indices]
    is_plain = type(sampler) is data.SequentialSampler or (
        type(sampler) is data.RandomSampler and not sampler.replacement and not sampler._num_samples
    )
    return list(range(len(sampler))) if is_plain else None


def loader_settings(loader: Any, example_size: int) -> Settings:
    if isinstance(loader, list | tuple):
        return {"batch-size": example_size, "data.shuffle": False}
    if not isinstance(loader, data.DataLoader):
        return {"batch-size": example_size}
    batches = loader.batch_sampler
    is_standard = batches is None or type(batches) is data.BatchSampler
    sampler = getattr(batches, "sampler", loader.sampler) if is_standard else batches
    is_ordered = isinstance(loader.dataset, data.IterableDataset) or isinstance(
        sampler, data.SequentialSampler | list | range
    )
    if not (is_standard and is_ordered) and _indices(loader) is None:
        log.warning(
            "dshost draws and batches the training samples itself, without the loader's %s",
            type(sampler).__name__,
        )
    return {
        "batch-size": getattr(batches, "batch_size", example_size),
        "data.shuffle": not is_ordered,
        "data.drop-last": getattr(batches, "drop_last", False),
    }


class _Column:
    """The rows of one tensor, end to end in a file."""

    def __init__(self, path: Path, like: Tensor) -> None:
        self.path, self.dtype, self.row_shape = path, like.dtype, like.shape[1:]
        self.widths: list[int] = []  # of each row's first dimension

    def append(self, rows: Tensor) -> None:
        self.widths += [rows.shape[1] if rows.dim() > 1 else 1] * len(rows)
        with self.path.open("ab") as file:
            file.write(rows.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)

    @property
    def is_ragged(self) -> bool:
        return len(set(self.widths)) > 1

    def _mapped(self, path: Path, rows: int) -> Tensor:
        size = rows * math.prod(self.row_shape[1:])
        return torch.from_file(str(path), shared=True, size=size, dtype=self.dtype)

    def stacked(self) -> Tensor:
        return self._mapped(self.path, sum(self.widths)).view(len(self.widths), *self.row_shape)

    def padded(self, filling: Tensor) -> Tensor:
        count, width, rest = len(self.widths), max(self.widths), self.row_shape[1:]
        result = self._mapped(self.path.with_suffix(".padded"), count * width).view(
            count, width, *rest
        )
        result[:] = filling
        rows = self._mapped(self.path, sum(self.widths)).view(-1, *rest).split(self.widths)
        for target, row in zip(result, rows, strict=True):
            target[: len(row)] = row
        return result


def _spool(batches: Iterable[Any], folder: Path) -> dict[str, _Column]:
    folder.mkdir()
    columns: dict[str, _Column] = {}
    for tensors in map(tensors_of, batches):
        columns = columns or {
            name: _Column(folder / str(i), x) for i, (name, x) in enumerate(tensors.items())
        }
        kinds = {name: (x.dtype, x.shape[2:]) for name, x in tensors.items()}
        if kinds != {name: (x.dtype, x.row_shape[1:]) for name, x in columns.items()}:
            raise Refusal(
                "the loader's batches differ in their tensors' names, types or shapes",
                "Only the batch size and the second dimension may change; pad the others.",
            )
        for name, rows in tensors.items():
            columns[name].append(rows)
    if not columns:
        raise Refusal("a loader gives no batches", "Give it data, or leave it out.")
    return columns


def _load(loader: Any, indices: list[int], size: int) -> Iterator[Any]:
    batches = [indices[start : start + size] for start in range(0, len(indices), size)]
    options = {
        name: getattr(loader, name) for name in ("num_workers", "collate_fn", "worker_init_fn")
    }
    return iter(data.DataLoader(loader.dataset, batch_sampler=batches, **options))


def _filling(loader: Any, indices: list[int], name: str, widths: list[int]) -> Tensor:
    """What the loader pads with, seen by batching the shortest sample with the longest."""
    pair = [loader.dataset[indices[widths.index(pick(widths))]] for pick in (min, max)]
    row = tensors_of(loader.collate_fn(pair))[name][0]
    tail = row[min(widths) :]
    # A mask that is padded on the left has an even tail too, but it is the sample's own.
    alone = tensors_of(loader.collate_fn(pair[:1]))[name][0]
    is_moved = row[-len(alone) :].equal(alone) and not row[: len(alone)].equal(alone)
    if len(row) != max(widths) or not (tail == tail[0]).all() or is_moved:
        raise Refusal(
            f"the loader pads '{name}' in some other way than at the end, with one value",
            "Pad on the right, or pad every sample to one length.",
        )
    return tail[0]


def _read_split(split: str, loader: Any, scratch: Path) -> dict[str, Tensor]:
    indices = _indices(loader)
    if indices is None:
        log.warning("the %s data is one pass of its loader; its sampler will not draw again", split)
        batches = _ending(split, loader)
    else:
        batches = _load(loader, indices, loader.batch_sampler.batch_size)
    columns = _spool(batches, scratch / "batches")
    if not any(column.is_ragged for column in columns.values()):
        return {name: column.stacked() for name, column in columns.items()}
    if indices is None:
        raise Refusal(
            f"the {split} batches differ in length, and their samples cannot be had one by one",
            "Use a DataLoader with batch_size, and `dshost --data.frames` to batch by length.",
        )

    # dshost makes other batches, so it needs each sample's own length.
    tensors: dict[str, Tensor] = {}
    lengths = {}
    for name, column in _spool(_load(loader, indices, 1), scratch / "samples").items():
        if column.is_ragged:
            tensors[name] = column.padded(_filling(loader, indices, name, column.widths))
            lengths[f"{name}.lengths"] = torch.tensor(column.widths, dtype=torch.int32)
        else:
            tensors[name] = column.stacked()
    longest = {"lengths": torch.stack(list(lengths.values())).amax(0)} if lengths else {}
    return longest | lengths | tensors


def write_data(loaders: dict[str, Any], folder: Path) -> None:
    log.warning(
        "%s holds each sample once, so any random augmentation is frozen; "
        "move it into the step, with torch's random functions, to keep it",
        folder,
    )
    folder.mkdir(parents=True, exist_ok=True)
    for split in SPLITS:
        if split not in loaders and (folder / f"{split}.safetensors").exists():
            log.warning("%s already holds %s data, which dshost will use", folder, split)
    for split, loader in loaders.items():
        with tempfile.TemporaryDirectory(dir=folder, prefix=".export-") as scratch:
            tensors = _read_split(split, loader, Path(scratch))
            written = Path(scratch, "whole")
            save_file(tensors, written)
            # safetensors makes it private; take the mode that the user's umask gives.
            written.chmod(Path(scratch, "batches", "0").stat().st_mode)
            written.replace(folder / f"{split}.safetensors")
            log.info("wrote %d %s samples", len(next(iter(tensors.values()))), split)
