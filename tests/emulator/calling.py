"""Call the emulator's kernels through CANN's C interface, with none of the package's code."""

import contextlib
import ctypes
import dataclasses
import math

import jax.numpy as jnp
import numpy as np
import pytest

from jax_aclnn._native import library
from jax_aclnn.testing import emulator

NULL, INVALID, UNSUPPORTED, FAULT, TILING = 161001, 161002, 207000, 507015, 561002
RELEASES = "8.5.0", "9.0.0", "9.1.0"
A2, A3, ASCEND_950 = "Ascend910B1", "Ascend910_9382", "Ascend950PR_9599"
DTYPES = dict(
    float32=0, float16=1, int8=2, int32=3, uint8=4, int16=6, uint16=7, uint32=8, int64=9,
    uint64=10, float64=11, bool=12, complex64=16, complex128=17, bfloat16=27,
)  # fmt: skip
POINTER, SIZE = ctypes.c_void_p, ctypes.c_uint64
NUMBERS = {
    "int64_t": ctypes.c_int64,
    "float": ctypes.c_float,
    "double": ctypes.c_double,
    "bool": ctypes.c_bool,
    "int32_t": ctypes.c_int32,
    "uint64_t": SIZE,
    "int8_t": ctypes.c_int8,
    "aclDataType": lambda name: ctypes.c_int(DTYPES[name]),
}


@dataclasses.dataclass
class Out:
    shape: tuple = ()
    dtype: str = "float32"


@dataclasses.dataclass
class Labelled:
    """An array or an `Out`, with the format NCL, NCHW or NCDHW that suits its rank."""

    tensor: object


@dataclasses.dataclass
class View:
    """An array that is described with these strides, in elements, or else with its own."""

    array: np.ndarray
    strides: tuple | None = None


def transposed(array):
    """The same values, with the last two axes swapped in memory."""
    *batch, rows, _ = array.shape
    outer = [math.prod(array.shape[axis + 1 :]) for axis in range(len(batch))]
    return View(array, (*outer, 1, rows))


def gapped(array):
    """The same values, in every second element of the memory."""
    return View(array.repeat(2, -1)[..., ::2])


class StatusError(Exception):
    pass


def fails_with(status):
    return pytest.raises(StatusError, match=f"^{status}:")


def cann(name, *arguments, returns=ctypes.c_int):
    function = library.load("emulator")[name]
    function.restype = returns
    result = function(*arguments)
    if returns is ctypes.c_int and result != 0:
        raise StatusError(f"{result}: {cann('aclGetRecentErrMsg', returns=ctypes.c_char_p)}")
    return POINTER(result) if returns is POINTER else result


class Call(contextlib.ExitStack):
    """One kernel call. Tensors are arrays, `Out` for outputs, or lists of either."""

    def __init__(self):
        super().__init__()
        self.outputs = []

    def allocate(self, size):
        memory = POINTER()
        if size > 0:
            cann("aclrtMalloc", ctypes.byref(memory), SIZE(size), 0)
            self.callback(cann, "aclrtFree", memory)
        return memory

    def tensor(self, value, acl_format=2):
        if isinstance(value, Labelled):
            return self.tensor(value.tensor, {3: 47, 4: 0, 5: 30}[len(value.tensor.shape)])
        if isinstance(value, View):
            return self.view(value.array, value.strides)
        dtype, rank = jnp.dtype(value.dtype), SIZE(len(value.shape))
        size = math.prod(value.shape) * dtype.itemsize
        memory = self.allocate(size)
        if isinstance(value, Out):
            self.outputs.append((value, memory, size))
        if size > 0:
            # Outputs start as zeros, as reused memory might.
            data = bytes(size) if isinstance(value, Out) else value.tobytes()
            cann("jax_aclnn_emulator_write", memory, data, SIZE(size))
        dims = (ctypes.c_int64 * rank.value)(*value.shape)
        layout = (dims, rank, DTYPES[dtype.name], None, SIZE(0), acl_format, dims, rank)
        return cann("aclCreateTensor", *layout, memory, returns=POINTER)

    def view(self, array, strides):
        strides = np.int64(strides or np.int64(array.strides) // array.itemsize)
        offsets = np.tensordot(strides, np.indices(array.shape), 1)
        storage = np.zeros(offsets.max(initial=0) + 1, array.dtype)
        storage[offsets] = array
        memory = self.allocate(storage.nbytes)
        cann("jax_aclnn_emulator_write", memory, storage.tobytes(), SIZE(storage.nbytes))
        dims, stored = np.int64(array.shape).tobytes(), np.int64(storage.shape).tobytes()
        layout = dims, SIZE(array.ndim), DTYPES[array.dtype.name], strides.tobytes(), SIZE(0), 2
        return cann("aclCreateTensor", *layout, stored, SIZE(1), memory, returns=POINTER)

    def argument(self, c_type, value):
        if c_type in NUMBERS:
            return NUMBERS[c_type](value)
        if value is None:
            return POINTER()
        if c_type.endswith("char*"):
            return ctypes.create_string_buffer(value.encode())
        kind = c_type.removeprefix("const ").removeprefix("acl").removesuffix("*")
        if kind == "Tensor":
            handle = self.tensor(value)
        elif kind == "Scalar":
            number = value if isinstance(value, np.int64) else np.float64(value)
            handle = cann(
                "aclCreateScalar", number.tobytes(), DTYPES[number.dtype.name], returns=POINTER
            )
        elif kind == "IntArray":
            members = (ctypes.c_int64 * len(value))(*value)
            handle = cann("aclCreateIntArray", members, SIZE(len(value)), returns=POINTER)
        elif kind == "BoolArray":
            handle = cann("aclCreateBoolArray", bytes(value), SIZE(len(value)), returns=POINTER)
        else:
            members = (POINTER * len(value))(*map(self.tensor, value))
            handle = cann("aclCreateTensorList", members, SIZE(len(value)), returns=POINTER)
        self.callback(cann, f"aclDestroy{kind}", handle)
        return handle

    def plan(self, kernel, values):
        parameters = zip(emulator.kernels()[kernel], values, strict=True)
        arguments = [self.argument(c_type, value) for (c_type, _), value in parameters]
        size, executor = SIZE(), POINTER()
        cann(f"{kernel}GetWorkspaceSize", *arguments, ctypes.byref(size), ctypes.byref(executor))
        return size, executor

    def results(self):
        for out, memory, size in self.outputs:
            data = ctypes.create_string_buffer(size)
            cann("jax_aclnn_emulator_read", data, memory, SIZE(size))
            yield np.frombuffer(data.raw, jnp.dtype(out.dtype)).reshape(out.shape)


def run(kernel, *values, soc=A2, cann_release=None):
    with emulator.configured(soc=soc, cann=cann_release), Call() as call:
        size, executor = call.plan(f"aclnn{kernel}", values)
        cann(f"aclnn{kernel}", call.allocate(size.value), size, executor, None)
        cann("aclrtSynchronizeStream", None)
        results = list(call.results())
    return results[0] if len(results) == 1 else results


def copied_unseen():
    """Whether the last launch asked for the room to copy a view. Some always ask for 512 bytes."""
    return emulator.launches()[-1].workspace_bytes > 512


def normal(*shape, dtype="float32", seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(jnp.dtype(dtype))


def integers(*shape, dtype="int8", seed=0, limit=128):
    return np.random.default_rng([seed, *shape]).integers(-limit, limit, shape).astype(dtype)


def f32(*values):
    return np.array(values, np.float32)


def f16(*values):
    return np.array(values, np.float16)


def unwritten(array):
    return set(array.tobytes()) == {0xFF}
