"""Python objects in a dshost checkpoint: a pickle, whose tensors lie beside it as safetensors."""

import functools
import inspect
import io
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dshost.trainer.rank import Rank

_STORABLE_TYPES = {
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
}


def is_storable(tensor: Any) -> bool:
    """Whether safetensors can hold it."""
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.dtype in _STORABLE_TYPES
        and tensor.layout is torch.strided
        and not (tensor.is_meta or tensor.is_nested)
    )


def put(
    rank: Rank,
    per_rank: bool,
    key: str,
    value: Any,
    names: dict[int, Any],
    incidental: Sequence[Any] = (),
) -> None:
    """Objects whose ids are in `names` are kept elsewhere, and only those names are written.

    The `incidental` parts of the value differ between equal runs, so they go where
    `dshost ckpt diff` does not look.
    """
    written: dict[int, tuple[Tensor, Any]] = {}
    texts = {part: part for part in incidental if type(part) is str}
    places = {
        id(texts[part] if type(part) is str else part): place
        for place, part in enumerate(incidental)
    }

    class Pickler(pickle.Pickler):
        def persistent_id(self, part: Any) -> Any:
            # A pickle's bytes depend on which equal strings are one object, which a resume changes.
            if type(part) is str:
                part = texts.setdefault(part, part)
            if id(part) in places:
                return "incidental", places[id(part)]
            if type(part) is str:
                return part
            if id(part) in names:
                return "named", names[id(part)]
            if type(part) is not Tensor or not is_storable(part) or part.requires_grad:
                return None
            if id(part) not in written:
                rank.put_tensor(per_rank, f"{key}.{len(written)}", part)
                written[id(part)] = part, ("tensor", len(written), part.is_cpu)
            return written[id(part)][1]

    stream = io.BytesIO()
    Pickler(stream, protocol=4).dump(value)
    rank.put_tensor(per_rank, key, torch.frombuffer(stream.getbuffer(), dtype=torch.uint8))
    if incidental:
        apart = bytearray(pickle.dumps(list(incidental), protocol=4))
        rank.put_incidental(key, torch.frombuffer(apart, dtype=torch.uint8))


def _bytes_of(tensor: Tensor) -> bytearray:
    buffer = bytearray(tensor.numel())
    torch.frombuffer(buffer, dtype=torch.uint8).copy_(tensor)
    return buffer


def get(rank: Rank, per_rank: bool, key: str, device: str, find: Callable[[Any], Any]) -> Any:
    """None if the checkpoint lacks the key. `find` gives the object for a name."""
    pickled = rank.get_tensor(per_rank, key)
    if pickled is None:
        return None
    apart = None if per_rank else rank.get_incidental(key)
    incidental = [] if apart is None else pickle.loads(_bytes_of(apart))
    read: dict[int, Tensor] = {}

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, reference: Any) -> Any:
            if isinstance(reference, str):
                return reference
            if reference[0] == "incidental":
                return incidental[reference[1]]
            if reference[0] == "named":
                return find(reference[1])
            _, number, is_cpu = reference
            if number not in read:
                tensor = rank.get_tensor(per_rank, f"{key}.{number}")
                assert tensor is not None
                read[number] = tensor if is_cpu else tensor.to(device)
            return read[number]

    return Unpickler(io.BytesIO(_bytes_of(pickled))).load()


def without_functions(state: Any) -> Any:
    """For schedulers' state. A lambda cannot be pickled, and a new scheduler has its own."""
    if type(state) is dict:
        return {k: without_functions(v) for k, v in state.items() if not _is_function(v)}
    return [without_functions(part) for part in state] if type(state) is list else state


def _is_function(value: Any) -> bool:
    if type(value) in (list, tuple):
        return any(map(_is_function, value))
    return inspect.isroutine(value) or isinstance(value, functools.partial)
