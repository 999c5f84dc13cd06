"""Writes data loaders out for the `tensors` plugin, or says why their batches would differ."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils import data

from dshost.export.batch import Axes, tensors_of
from dshost.export.collation import Collation, alike, copied
from dshost.export.data_folder import replace_splits
from dshost.export.refusal import Refusal, log
from dshost.export.sampling import Sampling, are_even, ending, sampler_of, sampling_of
from dshost.export.source import Settings
from dshost.export.spool import Column, Sample, Spool, samples_in

# The trials of a data set and its collate_fn.
_TRIAL_BATCHES = 4
_TRIAL_BATCH_SIZE = 16


def _collates(loader: Any) -> bool:
    """Whether its batches are just its collate_fn's, so that its samples can be had one by one."""
    return (
        isinstance(loader, data.DataLoader)
        and type(loader).__iter__ is data.DataLoader.__iter__
        and loader.batch_sampler is not None
    )


def _is_indexed(loader: Any) -> bool:
    return _collates(loader) and not isinstance(loader.dataset, data.IterableDataset)


def _load(
    loader: Any, indices: list[Any] | None, size: int, collate: Callable[[Any], Any], workers: int
) -> Iterable[Any]:
    """In a worker if the loader has any, since a data set may open its files for one."""
    return data.DataLoader(
        loader.dataset,
        size,
        sampler=indices,
        num_workers=min(workers, loader.num_workers),
        collate_fn=collate,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
    )


def _trial_batches(loader: Any, indices: list[Any] | None) -> list[list[Any]]:
    return list(islice(_load(loader, indices, _TRIAL_BATCH_SIZE, copied, 1), _TRIAL_BATCHES))


def _collation_of(loader: Any) -> Collation | None:
    """None if the loader gives whole batches only."""
    if not _collates(loader):
        return None
    collation = Collation(loader.collate_fn)
    if loader.collate_fn is data.default_collate:
        return collation
    indices: list[Any] | None = None
    if _is_indexed(loader):
        indices = list(next(iter(loader.batch_sampler), []))[:1]
    try:
        for (sample,) in islice(_load(loader, indices, 1, copied, 1), 1):
            collation.find_axes(sample)
    except Refusal:
        if loader.batch_size == 1:  # each item may be a batch, which the collate_fn only unwraps
            return None
        raise
    return collation


def sample_axes(loader: Any) -> Axes:
    """Whatever hides them is refused when the data is written, and harmless until then."""
    with suppress(Refusal):
        if collation := _collation_of(loader):
            return collation.axes
    return {}


def _collated_alone(collation: Collation, items: list[Any]) -> list[Sample]:
    if collation.function is data.default_collate:
        return samples_in(tensors_of(data.default_collate(items)))
    batches = ({name: x[None] for name, x in collation.alone(item).items()} for item in items)
    return [sample for batch in batches for sample in samples_in(batch)]


def _digest(samples: list[Sample]) -> int:
    """Whatever their order."""
    return sum(hash(frozenset(sample.items())) for sample in samples)


def _begins_alike(loader: Any) -> bool:
    axes = sample_axes(loader)
    first, second = (
        [samples_in(tensors_of(x, axes)) for x in islice(loader, _TRIAL_BATCHES)] for _ in range(2)
    )
    return first == second


def loader_settings(loader: Any, example_size: int, is_written: bool) -> Settings:
    if loader is None:
        return {"batch-size": example_size}
    if _is_indexed(loader):
        sampling = sampling_of("train", loader)
        shuffles = sampling.shuffles
        is_lost = sampling.draws is not None or sampling.draws_afresh or sampling.groups
        if is_lost and not is_written:
            log.warning(
                "without --data, nothing of the training loader's %s is kept",
                type(sampler_of(loader)).__name__,
            )
    else:
        shuffles = not _begins_alike(loader)
    return {
        "batch-size": example_size if _is_prebatched(loader) else _batch_size(loader, example_size),
        "data.shuffle": shuffles,
        "data.drop-last": getattr(getattr(loader, "batch_sampler", None), "drop_last", False),
    }


def _is_prebatched(loader: Any) -> bool:
    return getattr(loader, "batch_size", None) == 1 and _collation_of(loader) is None


def _batch_size(loader: Any, otherwise: int) -> int:
    return getattr(getattr(loader, "batch_sampler", None), "batch_size", None) or otherwise


class _Reader:
    """Of one split. `ignore` names what the user has agreed to go without."""

    def __init__(self, split: str, loader: Any, scratch: Path, ignore: Collection[str]) -> None:
        self._split, self._loader, self._ignore = split, loader, ignore
        self._spool = Spool(scratch)
        self._collation = _collation_of(loader)

    def _give_up_augmentation(self, problem: str) -> None:
        if "augmentation" not in self._ignore:
            raise Refusal(
                f"the {self._split} {problem}, but --data stores one draw for all epochs",
                "Augment in the step, with PyTorch's random functions, and leave shuffling to "
                "shuffle=True. Or keep that one draw: --ignore augmentation",
            )

    def _give_up_grouping(self, problem: str) -> None:
        if "sampler" not in self._ignore:
            raise Refusal(
                f"the {self._split} {problem}, but dshost makes its own batches",
                "If no sample's loss depends on the rest of its batch, go without: --ignore "
                "sampler. `dshost --data.frames` batches by length.",
            )

    def _sampling(self) -> Sampling:
        sampling = sampling_of(self._split, self._loader)
        name = type(sampler_of(self._loader)).__name__
        if sampling.draws_afresh:
            raise Refusal(
                f"the {self._split} loader's {name} draws other samples in each epoch, but --data "
                "would store one draw for all epochs",
                "Use shuffle=True, or a WeightedRandomSampler with replacement, which is kept.",
            )
        if sampling.groups:
            self._give_up_grouping(f"loader's {name} chooses which samples share a batch")
        return sampling

    def _try(self, collation: Collation, indices: list[Any] | None) -> None:
        if indices is not None:
            indices = indices[:: max(1, len(indices) // (_TRIAL_BATCHES * _TRIAL_BATCH_SIZE))]
        batches = _trial_batches(self._loader, indices)
        for batch in batches:
            collation.try_on(batch)
        if collation.random:
            self._give_up_augmentation(f"collate_fn draws '{min(collation.random)}' at random")
        if indices is None or "augmentation" in self._ignore:
            return
        for batch, again in zip(batches, _trial_batches(self._loader, indices), strict=True):
            for one, other in zip(*(map(collation.alone, x) for x in (batch, again)), strict=True):
                for name in (name for name in one if not alike(one[name], other[name])):
                    self._give_up_augmentation(f"data set draws '{name}' at random")

    def _collated(self, collation: Collation, indices: list[Any] | None) -> Iterator[list[Sample]]:
        size, workers = _batch_size(self._loader, _TRIAL_BATCH_SIZE), self._loader.num_workers
        collate = partial(_collated_alone, collation)
        return ending(self._split, _load(self._loader, indices, size, collate, workers))

    def _spool_stream(self, one_pass: Callable[[], Iterator[list[Sample]]]) -> list[int]:
        """Returns the sizes of its batches."""
        digest, sizes = 0, []
        for samples in one_pass():
            self._spool.append(samples)
            digest += _digest(samples)
            sizes.append(len(samples))
        if "augmentation" not in self._ignore and digest != sum(map(_digest, one_pass())):
            self._give_up_augmentation("loader gives other samples in each epoch")
        return sizes

    def _spool_ready_batches(self) -> None:
        """Their rows may be steps in time, so they stay together unless known to be samples."""
        sizes = self._spool_stream(
            lambda: (samples_in(tensors_of(x)) for x in ending(self._split, self._loader))
        )
        stated = _batch_size(self._loader, 1)
        if sizes and stated > 1 and sizes[0] != min(stated, sum(sizes)):
            raise Refusal(
                f"the {self._split} loader's batch_size is {stated}, but its first batch has "
                f"{sizes[0]} rows",
                "Give one row per sample, in the first dimension, or use a plain DataLoader.",
            )
        rows = "whose first dimension must count samples and not time"
        if not are_even(sizes):
            self._give_up_grouping(f"loader gives ready batches of several sizes, {rows}")
        if stated == 1 and max(sizes, default=0) > 1 and not _begins_alike(self._loader):
            self._give_up_grouping(f"loader shuffles ready batches, {rows}")

    def _padded(self, name: str, column: Column, indices: list[Any] | None) -> Tensor:
        if self._collation and indices:
            ends = [indices[column.widths.index(pick(column.widths))] for pick in (min, max)]
            self._collation.try_on(*_trial_batches(self._loader, ends))
        if not self._collation or name not in self._collation.fillings:
            raise Refusal(
                f"the {self._split} samples differ in the length of '{name}', and the loader does "
                "not show how it pads them",
                "Use a DataLoader with a batch_size and a collate_fn that pads, over a data set "
                "with an index.",
            )
        return column.padded(self._collation.fillings[name])

    def read(self) -> dict[str, Tensor]:
        collation, indices, draws = self._collation, None, None
        if _is_indexed(self._loader):
            sampling = self._sampling()
            indices, draws = sampling.indices, sampling.draws
        if collation is None:
            draws = None
            self._spool_ready_batches()
        elif indices is None:
            self._try(collation, None)
            self._spool_stream(partial(self._collated, collation, None))
        else:
            self._try(collation, indices)
            for samples in self._collated(collation, indices):
                self._spool.append(samples)
        if not self._spool.columns:
            raise Refusal("a loader gives no batches", "Give it data, or leave it out.")

        tensors, lengths = {}, {}
        for name, column in self._spool.columns.items():
            if column.is_ragged:
                tensors[name] = self._padded(name, column, indices)
                lengths[f"{name}.lengths"] = torch.tensor(column.widths, dtype=torch.int32)
            else:
                tensors[name] = column.stacked()
        extra = {"lengths": torch.stack(list(lengths.values())).amax(0)} if lengths else {}
        return extra | ({} if draws is None else {"sampler.draws": draws}) | lengths | tensors


def write_data(loaders: dict[str, Any], folder: Path, ignore: Collection[str] = ()) -> None:
    def read(split: str, scratch: Path) -> dict[str, Tensor]:
        return _Reader(split, loaders[split], scratch, ignore).read()

    replace_splits(folder, loaders, read)
