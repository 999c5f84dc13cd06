"""Reads a file of torch.save.

torch.load either runs the code that a file names, or refuses the whole file over one odd object.
Here nothing is built but the tensors that are asked for.
"""

import io
import zipfile
from typing import IO, Any

import torch
from torch import Tensor

from dshost.convert.inert import InertUnpickler, Record

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_COUNT_BYTES = 8  # before each storage of a legacy file
_REBUILD = "torch._utils._rebuild_"
_OF_SUBCLASS = "torch._tensor._rebuild_from_type"


def is_tensor(value: Any) -> bool:
    is_called = isinstance(value, Record) and bool(value.arguments)
    return is_called and value.name.startswith((_REBUILD, _OF_SUBCLASS))


def _dtype(named: Record) -> torch.dtype:
    """From a dtype's name, or a storage class's."""
    name = named.name.rpartition(".")[2]
    if name == "UntypedStorage":
        return torch.uint8
    is_storage = name.endswith("Storage")
    dtype = torch.serialization.StorageType(name).dtype if is_storage else vars(torch)[name]
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{named.name} is not a numeric type")
    return dtype


class TorchFile:
    content: Any  # with a Record in the place of every object

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        is_zip = file.read(2) == b"PK"  # as all are since PyTorch 1.6
        file.seek(0)
        self._archive = zipfile.ZipFile(file) if is_zip else None
        self._extents: dict[str, tuple[int, int]] = {}  # of a legacy file's storages
        if self._archive is None:
            self._read_legacy()
            return
        for member in self._archive.infolist():
            if member.CRC == 0:  # torch.save can be told to compute none
                del member.CRC
        names = self._archive.namelist()
        self._root = names[0].partition("/")[0]
        if f"{self._root}/constants.pkl" in names:
            raise ValueError("it is a TorchScript program")
        if f"{self._root}/byteorder" in names and self._member("byteorder") != b"little":
            raise ValueError("it is big-endian")
        self.content = InertUnpickler(io.BytesIO(self._member("data.pkl"))).load()

    def _read_legacy(self) -> None:
        if InertUnpickler(self._file).load() != _LEGACY_MAGIC:
            raise ValueError("it does not begin as such a file does")
        for _ in ("version", "system"):
            InertUnpickler(self._file).load()
        unpickler = InertUnpickler(self._file)
        self.content = unpickler.load()
        sizes = {
            key: count * _dtype(kind).itemsize for _, kind, key, _, count, _ in unpickler.storages
        }
        keys = InertUnpickler(self._file).load()
        offset = self._file.tell()
        for key in keys:
            self._extents[key] = offset + _COUNT_BYTES, sizes[key]
            offset += _COUNT_BYTES + sizes[key]

    def _member(self, name: str) -> bytes:
        assert self._archive is not None
        return self._archive.read(f"{self._root}/{name}")

    def _storage(self, reference: tuple[Any, ...], dtype: torch.dtype) -> Tensor:
        _, _, key, _, _, *view = reference
        if self._archive is not None:
            content = self._member(f"data/{key}")
        else:
            offset, size = self._extents[key]
            self._file.seek(offset)
            content = self._file.read(size)
        if not content:
            return torch.empty(0, dtype=dtype)
        return torch.frombuffer(bytearray(content), dtype=dtype)[view[0][1] if any(view) else 0 :]

    def _strided(self, kind: str, arguments: tuple[Any, ...]) -> Tensor:
        storage, offset, shape, strides, *rest = arguments
        dtype = _dtype(rest.pop(2) if kind == "tensor_v3" else storage[1])
        values = self._storage(storage, dtype)
        tensor = values.as_strided(shape, strides, values.storage_offset() + offset)
        flags = rest[2] if len(rest) > 2 and rest[2] else {}
        tensor = tensor.conj_physical() if flags.get("conj") else tensor
        return -tensor if flags.get("neg") else tensor

    def _sparse(self, layout: Record, parts: tuple[Any, ...]) -> Tensor:
        tensors: list[Any] = [self.tensor(part) for part in parts if is_tensor(part)]
        size = parts[len(tensors)]
        shape = size.arguments[0] if isinstance(size, Record) else size
        kind = vars(torch)[layout.arguments[0].removeprefix("torch.")]
        tensors.append(shape)
        if kind is torch.sparse_coo:
            return torch.sparse_coo_tensor(*tensors, check_invariants=True).to_dense()
        return torch.sparse_compressed_tensor(
            *tensors, layout=kind, check_invariants=True
        ).to_dense()

    def tensor(self, made: Record) -> Tensor:
        """A plain, dense one, for a Record that is_tensor."""
        kind, arguments = made.name.removeprefix(_REBUILD), made.arguments
        if kind.startswith(_OF_SUBCLASS):
            return self.tensor(arguments[0](*arguments[2]))
        if kind in ("parameter", "parameter_with_state"):
            return self.tensor(arguments[0])
        if kind in ("tensor", "tensor_v2", "tensor_v3"):
            return self._strided(kind, arguments)
        if kind == "sparse_tensor":
            return self._sparse(*arguments)
        if kind == "device_tensor_from_cpu_tensor":
            return self.tensor(arguments[0]).to(_dtype(arguments[1]))
        raise ValueError(f"it is a {kind}, not a plain tensor")
