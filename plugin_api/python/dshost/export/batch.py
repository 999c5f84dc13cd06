"""A batch as the model takes it, and as named tensors with a row a sample."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from dshost.export.refusal import Refusal, Unavailable

BATCH = "batch"  # the name of the first dimension

Sizes = dict[str, int]  # of the dimensions that may change
Axes = dict[str, int]  # for each tensor, the dimension that counts the samples, if not the first


class _Fields(dict[str, Any]):
    """Stands for a mapping that pytree does not know, such as a tokenizer's BatchEncoding."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the batch has no '{name}'")
        return self[name]

    def to(self, *_: object, **__: object) -> "_Fields":
        return self  # its tensors are on the device already


pytree.register_pytree_node(
    _Fields,
    lambda fields: (list(fields.values()), list(fields)),
    lambda values, keys: _Fields(zip(keys, values, strict=True)),
    flatten_with_keys_fn=lambda fields: (
        [(pytree.MappingKey(key), value) for key, value in fields.items()],
        list(fields),
    ),
)


def _holds_no_tensor(node: object) -> bool:
    return not any(isinstance(leaf, Tensor) for leaf in pytree.tree_leaves(node))


def _key_name(key: object) -> str:
    return next(str(getattr(key, kind)) for kind in ("key", "idx", "name") if hasattr(key, kind))


def _flatten(batch: Any) -> tuple[dict[str, Any], pytree.TreeSpec]:
    plain = pytree.tree_map(lambda x: _Fields(x) if isinstance(x, Mapping) else x, batch)
    leaves, spec = pytree.tree_flatten_with_path(plain, is_leaf=_holds_no_tensor)
    return {".".join(map(_key_name, path)) or "0": leaf for path, leaf in leaves}, spec


def shapes_of(batch: Any) -> dict[str, list[int]]:
    return {name: list(x.shape) for name, x in _flatten(batch)[0].items() if isinstance(x, Tensor)}


def tensors_of(batch: Any, axes: Axes | None = None) -> dict[str, Tensor]:
    """With the samples first, by their keys or their positions in a tuple: `0`, `0.input_ids`."""
    tensors = {
        name: x.movedim(axes[name], 0) if axes and 0 < axes.get(name, 0) < x.dim() else x
        for name, x in _flatten(batch)[0].items()
        if isinstance(x, Tensor)
    }
    counts = {len(x) if x.dim() > 0 else 0 for x in tensors.values()}
    if len(counts) != 1 or 0 in counts:
        shapes = ", ".join(f"{name} {shape}" for name, shape in shapes_of(batch).items())
        raise Refusal(
            f"a batch's tensors must each have one row per sample, but it holds {shapes or 'none'}",
            "Collate samples into a tuple or dict of tensors, padded, with the samples first. "
            "Compute what belongs to the whole batch in the step, or keep it in a buffer.",
        )
    return tensors


@dataclass
class Layout:
    """What the batches of one split have in common."""

    example: dict[str, Tensor]
    lengths: dict[str, str]  # for each tensor that is a sequence, its second dimension's name
    varying: set[str]  # the dimensions that must be able to change
    _axes: Axes
    _leaves: dict[str, Any]
    _spec: pytree.TreeSpec

    @classmethod
    def of(
        cls,
        batches: Sequence[Any],
        sequences: Sequence[str] | None,
        device: str,
        axes: Axes | None = None,
    ) -> "Layout":
        seen = [tensors_of(batch, axes) for batch in batches]
        widths = {
            name: tuple(batch[name].shape[1] for batch in seen)
            for name, x in seen[0].items()
            if x.dim() > 1
        }
        # Token ids, masks and labels that are equally long in every batch share one dimension.
        dimensions: dict[tuple[int, ...], str] = {}
        for name, width in widths.items():
            like_tokens = seen[0][name].dim() == 2 and not seen[0][name].is_floating_point()
            wanted = like_tokens if sequences is None else name in sequences
            if (wanted or len(set(width)) > 1) and width[0] > 1:
                dimensions.setdefault(width, f"length of {name}")
        for name, x in seen[0].items():
            if any(batch[name].shape[2:] != x.shape[2:] for batch in seen):
                raise Refusal(
                    f"the batch's tensor '{name}' changes in size beyond its second dimension",
                    "Only the batch size and a sequence's length may change; pad the others.",
                )
        return cls(
            {name: x.to(device).contiguous() for name, x in seen[0].items()},
            {name: dimensions[width] for name, width in widths.items() if width in dimensions},
            {BATCH} | {name for width, name in dimensions.items() if len(set(width)) > 1},
            axes or {},
            *_flatten(batches[0]),
        )

    @property
    def samples(self) -> int:
        return len(next(iter(self.example.values())))

    @property
    def sizes(self) -> Sizes:
        """The example's, but of two samples at least: a tracer takes a size of one for fixed."""
        lengths = {length: self.example[name].shape[1] for name, length in self.lengths.items()}
        return {BATCH: max(2, self.samples), **lengths}

    def shape(self, name: str) -> list[int | str]:
        shape: list[int | str] = [BATCH, *self.example[name].shape[1:]]
        if name in self.lengths:
            shape[1] = self.lengths[name]
        return shape

    def resized(self, sizes: Sizes) -> list[Tensor]:
        """The example, cut short or repeated."""
        tensors = []
        for name, x in self.example.items():
            for axis, size in enumerate(self.shape(name)):
                if isinstance(size, str):
                    x = x.index_select(axis, torch.arange(sizes[size]).to(x.device) % x.shape[axis])
            tensors.append(x)
        return tensors

    def batch(self, tensors: Sequence[Tensor]) -> Any:
        """Puts the tensors back into the structure that the loader gave."""
        given = dict(zip(self.example, tensors, strict=True))
        for name, axis in self._axes.items():
            if axis > 0:
                moved = given[name].movedim(0, axis)
                given[name] = moved.clone(memory_format=torch.contiguous_format)
        fix = "Turn it into a tensor in the data set or in its collate_fn."
        leaves = [
            given.get(name, None if leaf is None else Unavailable(f"the batch's '{name}'", fix))
            for name, leaf in self._leaves.items()
        ]
        return pytree.tree_unflatten(leaves, self._spec)
