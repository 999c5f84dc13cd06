"""Which samples a DataLoader takes in an epoch, and whether dshost can take them in that way."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import data

from dshost.export.refusal import Refusal

_MOST_UNCOUNTED_BATCHES = 100_000
_EPOCHS_COMPARED = 3


@dataclass
class Sampling:
    indices: list[Any]  # of the samples to store
    shuffles: bool
    draws: Tensor | None = None  # how often an epoch draws each on average, if with replacement
    draws_afresh: bool = False  # in a way that dshost cannot follow
    groups: bool = False  # perhaps chooses which samples share a batch


def ending(split: str, batches: Iterable[Any]) -> Iterator[Any]:
    """One without a length may be endless, and would fill the disk."""
    most = _MOST_UNCOUNTED_BATCHES
    with suppress(TypeError):
        most = max(len(batches), most)  # type: ignore[arg-type]
    for count, batch in enumerate(batches):
        if count == most:
            raise Refusal(
                f"the {split} loader has not ended after {most:,} batches",
                "Cut an endless data set to one epoch, or give a long one a __len__.",
            )
        yield batch


def sampler_of(loader: Any) -> Any:
    batches = loader.batch_sampler
    return batches.sampler if type(batches) is data.BatchSampler else batches


def _plain(indices: Iterable[Any]) -> list[Any]:
    return [index.item() if isinstance(index, Tensor) else index for index in indices]


def _with_replacement(weights: Tensor, count: int) -> Sampling:
    return Sampling(list(range(len(weights))), True, weights.double() / weights.sum() * count)


def _observed(split: str, loader: Any) -> Sampling:
    """Of a sampler that only its draws can tell about."""
    sampler = sampler_of(loader)
    is_batched = sampler is loader.batch_sampler
    batches = sampler if is_batched else data.BatchSampler(sampler, loader.batch_size or 1, False)
    epochs = []
    for epoch in reversed(range(_EPOCHS_COMPARED)):
        for owner in (sampler, getattr(sampler, "sampler", sampler)):
            if hasattr(owner, "set_epoch"):
                owner.set_epoch(epoch)
        epochs.append([_plain(batch) for batch in ending(split, batches)])
    orders = [[index for batch in epoch for index in batch] for epoch in epochs]
    shuffles = any(order != orders[0] for order in orders)
    return Sampling(
        sorted(orders[0]) if shuffles else orders[0],
        shuffles,
        draws_afresh=shuffles and any(Counter(order) != Counter(orders[0]) for order in orders),
        groups=(shuffles and not isinstance(sampler, data.RandomSampler))
        or not are_even([len(batch) for batch in epochs[0]]),
    )


def are_even(sizes: list[int]) -> bool:
    """Whether batches are as dshost would cut them: of one size, but for a shorter last one."""
    return len(set(sizes[:-1])) <= 1 and sizes[-1:] <= sizes[:1]


def sampling_of(split: str, loader: Any) -> Sampling:
    sampler = sampler_of(loader)
    kind = type(sampler)
    if kind is data.SequentialSampler:
        return Sampling(list(range(len(sampler))), False)
    if kind is data.SubsetRandomSampler:
        return Sampling(_plain(sampler.indices), True)
    if kind is data.DistributedSampler:  # dshost divides the samples among the ranks itself
        return Sampling(list(range(len(sampler.dataset))), sampler.shuffle)
    if kind is data.WeightedRandomSampler and sampler.replacement:
        return _with_replacement(sampler.weights, len(sampler))
    if kind is data.RandomSampler and sampler.replacement:
        return _with_replacement(torch.ones(len(sampler.data_source)), len(sampler))
    if kind is data.RandomSampler and len(sampler) == len(sampler.data_source):
        return Sampling(list(range(len(sampler))), True)
    return _observed(split, loader)
