"""Finds out what a collate_fn does, by trying it.

dshost stores samples and makes its own batches, by stacking rows and padding them at the end. That
gives the loader's batches only if each sample comes out the same whatever shares its batch.
"""

import copy
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils import data

from dshost.export.batch import Axes, shapes_of, tensors_of
from dshost.export.refusal import Refusal, line_of, summary_of

Tensors = dict[str, Tensor]

_SEEDS = 8  # tried on each batch, since an augmentation may act only now and then


def copied(samples: Sequence[Any]) -> list[Any]:
    """A collate_fn may change its samples. A deep copy of a tensor's row would copy all rows."""

    def own(leaf: Any) -> Any:
        return leaf.detach().clone() if isinstance(leaf, Tensor) else copy.deepcopy(leaf)

    return [pytree.tree_map(own, sample) for sample in samples]


def alike(one: Tensor, other: Tensor) -> bool:
    """To rounding, which may depend on the size of the batch."""
    if one.shape != other.shape or one.dtype != other.dtype:
        return False
    if one.equal(other) or not one.is_floating_point():
        return one.equal(other)
    rounding = 1e-5 * float(one.double().nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(one.double(), other.double(), 0, rounding, equal_nan=True)


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    states = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            random.seed(seed)
            np.random.seed(seed)
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def _starts_with(row: Tensor, own: Tensor) -> bool:
    return alike(row[: len(own)] if row.dim() == own.dim() > 0 else row, own)


@dataclass
class Collation:
    function: Callable[[list[Any]], Any]
    axes: Axes = field(default_factory=dict)
    # What the trials have shown so far.
    fillings: Tensors = field(default_factory=dict)  # what each tensor is padded with
    random: set[str] = field(default_factory=set)  # the tensors that differ from call to call

    def _refusal(self, problem: str, fix: str) -> Refusal:
        is_users = self.function is not data.default_collate
        return Refusal(
            f"the collate_fn {problem}", fix, line_of(self.function) if is_users else None
        )

    def _call(self, samples: Sequence[Any]) -> Any:
        try:
            return self.function(copied(samples))
        except Exception as error:
            raise self._refusal(
                f"fails on a batch that dshost could make ({summary_of(error)})",
                "It must take any samples together, and pad those that differ in length.",
            ) from error

    def _tensors(self, samples: Sequence[Any]) -> Tensors:
        tensors = tensors_of(self._call(samples), self.axes)
        if (rows := len(next(iter(tensors.values())))) != len(samples):
            raise self._refusal(
                f"makes {rows} rows of {len(samples)} samples",
                "Keep one row per sample, and leave out bad samples in the data set.",
            )
        return tensors

    def find_axes(self, sample: Any) -> None:
        """Sees which dimension of each tensor grows with the batch."""
        two, four = (shapes_of(self._call([sample] * count)) for count in (2, 4))
        for name, shape in four.items():
            pairs = list(zip(two.get(name, []), shape, strict=False))
            if pairs.count((2, 4)) != 1:
                raise self._refusal(
                    f"gives '{name}' no single dimension that counts the samples: its shape is "
                    f"{two.get(name, 'absent')} for two samples and {shape} for four",
                    "Give every tensor one, and compute what belongs to the whole batch in the "
                    "step, or keep it in a buffer.",
                )
            self.axes[name] = pairs.index((2, 4))

    def alone(self, sample: Any) -> Tensors:
        """Its rows. It is batched with itself, since squeeze() would undo a batch of one."""
        return {name: rows[0] for name, rows in self._tensors([sample, sample]).items()}

    def _mixing_refusal(self, name: str) -> Refusal:
        return self._refusal(
            f"makes a sample's '{name}' depend on the rest of its batch, as mixup, a statistic of "
            "the batch or a position in it does",
            "dshost makes its own batches, so do that in the step.",
        )

    def _padding_refusal(self, name: str) -> Refusal:
        return self._refusal(
            f"brings '{name}' to one length in some other way than by padding it at the end, with "
            "one value, to the batch's longest",
            "Pad on the right, or pad every sample to one length. Shift or mix them in the step.",
        )

    def _try_randomness(self, samples: list[Any]) -> None:
        def drawn(seed: int, batch: list[Any]) -> Tensors:
            with _seeded(seed):
                return self._tensors(batch)

        batches = [drawn(seed, samples) for seed in range(_SEEDS)]
        self.random |= {
            name for name, x in batches[0].items() if not all(alike(x, y[name]) for y in batches)
        }
        for seed, batch in enumerate(batches if self.random else []):
            again, without_others = drawn(seed, samples), drawn(seed, samples[:1] * len(samples))
            for name in sorted(self.random):
                # One with a generator of its own does not repeat, and nothing can be told.
                repeats = alike(batch[name], again[name])
                is_as_wide = batch[name].shape == without_others[name].shape
                if repeats and is_as_wide and not alike(batch[name][0], without_others[name][0]):
                    raise self._mixing_refusal(name)

    def _note_filling(self, name: str, tail: Tensor) -> None:
        if not alike(tail, self.fillings.setdefault(name, tail[0]).expand_as(tail)):
            raise self._padding_refusal(name)

    def try_on(self, samples: list[Any]) -> None:
        """Refuses unless their batch is what dshost would make of them, in some order."""
        alone = [self.alone(sample) for sample in samples]
        # The longest first, since a short sample may be the beginning of a long one.
        order = sorted(range(len(alone)), key=lambda i: -sum(map(torch.numel, alone[i].values())))
        self._try_randomness([samples[i] for i in order])
        batch = self._tensors(samples)

        ragged = set()
        for name, rows in batch.items():
            widths = {len(own[name]) for own in alone if rows.dim() > 1}
            ragged |= {name} if len(widths) > 1 else set()
            if widths and name not in self.random and rows.shape[1] != max(widths):
                raise self._padding_refusal(name)

        def misfits(own: Tensors, row: int) -> list[str]:
            steady = (name for name in batch if name not in self.random)
            return [name for name in steady if not _starts_with(batch[name][row], own[name])]

        free = list(range(len(samples)))
        for position in order:
            own = alone[position]
            # A collate_fn may sort its samples.
            row = min(free, key=lambda row: (len(misfits(own, row)), row != position))
            for name in misfits(own, row):
                raise self._padding_refusal(name) if name in ragged else self._mixing_refusal(name)
            free.remove(row)
            for name in ragged:
                if len(tail := batch[name][row, len(own[name]) :]):
                    self._note_filling(name, tail)
