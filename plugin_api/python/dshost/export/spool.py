"""Gathers samples into tensors through the disk, so that any number will do."""

import math
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from dshost.export.refusal import Refusal


class Row(NamedTuple):
    """One sample's part of a tensor. Unlike a tensor, it leaves a worker without an open file."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    content: bytes


Sample = dict[str, Row]


def _rows_of(x: Tensor) -> list[Row]:
    flat = x.detach().cpu().reshape(-1).clone(memory_format=torch.contiguous_format)
    content, shape = flat.view(torch.uint8).numpy().tobytes(), tuple(x.shape[1:])
    size = len(content) // len(x)
    return [Row(x.dtype, shape, content[i * size : (i + 1) * size]) for i in range(len(x))]


def samples_in(tensors: dict[str, Tensor]) -> list[Sample]:
    columns = map(_rows_of, tensors.values())
    return [dict(zip(tensors, rows, strict=True)) for rows in zip(*columns, strict=True)]


class Column:
    """The rows of one tensor, end to end in a file."""

    def __init__(self, path: Path, like: Row) -> None:
        self.path, self.dtype, self.row_shape = path, like.dtype, like.shape
        self.widths: list[int] = []  # of each row's first dimension

    def takes(self, row: Row) -> bool:
        kind = self.dtype, len(self.row_shape), self.row_shape[1:]
        return (row.dtype, len(row.shape), row.shape[1:]) == kind

    def append(self, rows: list[Row]) -> None:
        self.widths += [row.shape[0] if row.shape else 1 for row in rows]
        with self.path.open("ab") as file:
            file.writelines(row.content for row in rows)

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


class Spool:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.columns: dict[str, Column] = {}

    def append(self, samples: list[Sample]) -> None:
        self.columns = self.columns or {
            name: Column(self._folder / str(i), row)
            for i, (name, row) in enumerate(samples[0].items())
        }
        for sample in samples:
            for name in sorted(sample.keys() | self.columns.keys()):
                is_known = name in sample and name in self.columns
                if not (is_known and self.columns[name].takes(sample[name])):
                    raise Refusal(
                        f"the samples do not all have '{name}', in one type and shape",
                        "Only a sample's first dimension may change; pad the others.",
                    )
        for name, column in self.columns.items():
            column.append([sample[name] for sample in samples])
