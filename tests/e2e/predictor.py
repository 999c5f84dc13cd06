"""libdshost-infer's C API, through ctypes."""

import ctypes as c
import json

import numpy as np

from harness import BUILD

TYPES = {"F32": np.float32, "F64": np.float64, "I64": np.int64}


class Array(c.Structure):
    _fields_ = [
        ("size", c.c_uint32),
        ("name", c.c_char_p),
        ("dtype", c.c_char_p),
        ("dimensions", c.c_uint64),
        ("shape", c.POINTER(c.c_int64)),
        ("data", c.c_void_p),
    ]


library = c.CDLL(str(BUILD / "lib/libdshost-infer.so"))
library.dshost_last_error.restype = library.dshost_describe.restype = c.c_char_p
library.dshost_output_at.restype = c.POINTER(Array)


class CallError(Exception):
    def __init__(self, status):
        super().__init__(library.dshost_last_error().decode())
        self.status = status


def check(status):
    if status:
        raise CallError(status)


def lend(name, values):
    dtype = next(key for key, each in TYPES.items() if each == values.dtype)
    shape = (c.c_int64 * values.ndim)(*values.shape)
    size = c.sizeof(Array)
    return Array(size, name.encode(), dtype.encode(), values.ndim, shape, values.ctypes.data)


def read(array):
    shape = array.shape[: array.dimensions]
    if array.dtype == b"TEXT":
        return [text.decode() for text in c.cast(array.data, c.POINTER(c.c_char_p))[: shape[0]]]
    dtype = np.dtype(TYPES[array.dtype.decode()])
    return np.frombuffer(
        c.string_at(array.data, dtype.itemsize * int(np.prod(shape))), dtype
    ).reshape(shape)


class Predictor:
    def __init__(self, folder, *settings):
        self.handle = c.c_void_p()
        listed = (c.c_char_p * (len(settings) + 1))(*map(str.encode, settings))
        check(library.dshost_open(str(folder).encode(), listed, c.byref(self.handle)))

    def close(self):
        library.dshost_close(self.handle)

    @property
    def description(self):
        return json.loads(library.dshost_describe(self.handle))

    def call(self, function, *arguments):
        outputs, found = c.c_void_p(), {}
        check(function(self.handle, *arguments, c.byref(outputs)))
        while array := library.dshost_output_at(outputs, c.c_uint64(len(found))):
            found[array.contents.name.decode()] = read(array.contents)
        library.dshost_free_outputs(outputs)
        return found

    def __call__(self, **tensors):
        return self.call_arrays([lend(name, values) for name, values in tensors.items()])

    def call_arrays(self, arrays):
        pointers = (c.POINTER(Array) * len(arrays))(*map(c.pointer, arrays))
        return self.call(library.dshost_predict, pointers, c.c_uint64(len(arrays)))

    def raw(self, *texts):
        starts = (c.c_char_p * len(texts))(*map(str.encode, texts))
        return self.call(library.dshost_predict_raw, starts, None, c.c_uint64(len(texts)))
