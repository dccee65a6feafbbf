"""Interpret a kernel's Python source on the host, with a greenlet for each CUDA thread and checked memory accesses."""

import collections
import ctypes
import functools
import struct
import types

import greenlet
import numpy as np
from numba_cuda_mlir import cuda
from numba_cuda_mlir import types as numba_types
from numba_cuda_mlir.cuda import experimental, libdevice
from simulated_cupy import DeviceArray

from schuss.backends.cuda.compilation import WARP_SIZE, replace_dependencies

MAX_POLL_COUNT = 100_000


class Pointer:
    """A bare pointer into an allocation, which is what a kernel receives for an array."""

    def __init__(self, allocation, offset):
        self.allocation = allocation
        self.offset = offset

    @classmethod
    def from_array(cls, array):
        owner = array
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        return cls(owner.ravel("K").view(array.dtype), (array.ctypes.data - owner.ctypes.data) // array.itemsize)

    def locate(self, index):
        if not 0 <= self.offset + index < len(self.allocation):
            raise IndexError(f"Index {self.offset + index} is outside an allocation of {len(self.allocation)} values.")
        return self.offset + index

    def __getitem__(self, index):
        return self.allocation.item(self.locate(index))

    def __setitem__(self, index, value):
        self.allocation[self.locate(index)] = value

    def __add__(self, count):
        return Pointer(self.allocation, self.offset + count)


def convert_argument(value):
    if isinstance(value, tuple):
        items = [convert_argument(item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    return Pointer.from_array(value.values) if isinstance(value, DeviceArray) else value


def allocate(shape, dtype):
    return np.full(shape, np.nan, dtype) if np.dtype(dtype).kind == "f" else np.full(shape, 2**30, np.int64)


class Grid:
    """The state of one launch. Threads run in turn, each until it waits for another."""

    def __init__(self, block_count, block_size):
        self.block_count = block_count
        self.block_size = block_size
        self.ready = collections.deque()
        self.waiting = collections.defaultdict(list)
        self.shared_arrays = {}
        self.shuffled_values = {}
        self.poll_count = 0

    def run(self, function, arguments):
        threads = [greenlet.greenlet(lambda: function(*arguments)) for _ in range(self.block_count * self.block_size)]
        for index, thread in enumerate(threads):
            thread.grid = self
            thread.index = index
            thread.shared_count = 0
            thread.parity = 0
        self.ready.extend(threads)
        while self.ready:
            assert self.poll_count < MAX_POLL_COUNT, "The kernel polls for a value that no thread stores."
            self.ready.popleft().switch()
        assert all(thread.dead for thread in threads), "Some threads wait at a barrier that others never reach."

    def wait(self, group_size):
        """Wait for all threads of the current thread's warp, block or grid."""
        thread = greenlet.getcurrent()
        key = group_size, thread.index // group_size
        self.waiting[key].append(thread)
        if len(self.waiting[key]) == group_size:
            self.ready.extendleft(self.waiting.pop(key))
            self.poll_count = 0
        thread.parent.switch()

    def yield_to_others(self):
        self.poll_count += 1
        self.ready.append(greenlet.getcurrent())
        greenlet.getcurrent().parent.switch()


class Index:
    def __init__(self, compute):
        self.compute = compute

    @property
    def x(self):
        thread = greenlet.getcurrent()
        return self.compute(thread.index, thread.grid)


def get_grid():
    return greenlet.getcurrent().grid


def get_grid_size(_dimension_count=1):
    return get_grid().block_count * get_grid().block_size


def allocate_shared(shape, dtype):
    thread = greenlet.getcurrent()
    thread.shared_count += 1
    key = thread.index // thread.grid.block_size, thread.shared_count
    if key not in thread.grid.shared_arrays:
        thread.grid.shared_arrays[key] = allocate(shape, dtype)
    return thread.grid.shared_arrays[key]


def shuffle_xor(_mask, value, lane_mask):
    thread = greenlet.getcurrent()
    parity = thread.parity = 1 - thread.parity
    thread.grid.shuffled_values[parity, thread.index] = value
    thread.grid.wait(WARP_SIZE)
    return thread.grid.shuffled_values[parity, thread.index ^ lane_mask]


def view_as_array(pointer, shape):
    """Return a view of the memory at a pointer. Like the real one it may overrun an array that is never indexed."""
    values = pointer.allocation[pointer.offset :]
    if np.ndim(shape) == 0:
        return values[:shape]
    layer_size = int(np.prod(shape[1:]))
    return values[: min(shape[0], len(values) // layer_size) * layer_size].reshape(-1, *shape[1:])


def add_atomically(array, index, value):
    array[index] += value


def run_inline_ptx(instruction, *operands):
    """Execute the two instructions in use: a relaxed 64-bit store, and the load that polls for it."""
    if instruction.startswith("st.relaxed"):
        ctypes.c_int64.from_address(operands[1]).value = operands[3]
        return None
    assert instruction.startswith("ld.relaxed")
    get_grid().yield_to_others()
    return ctypes.c_int64.from_address(operands[3]).value


REPLACEMENTS = {
    cuda: types.SimpleNamespace(
        threadIdx=Index(lambda index, grid: index % grid.block_size),
        blockIdx=Index(lambda index, grid: index // grid.block_size),
        gridDim=Index(lambda _, grid: grid.block_count),
        grid=lambda _: greenlet.getcurrent().index,
        gridsize=get_grid_size,
        syncwarp=lambda: get_grid().wait(WARP_SIZE),
        syncthreads=lambda: get_grid().wait(get_grid().block_size),
        cg=types.SimpleNamespace(
            this_grid=lambda: types.SimpleNamespace(sync=lambda: get_grid().wait(get_grid_size()))
        ),
        shfl_xor_sync=shuffle_xor,
        local=types.SimpleNamespace(array=allocate),
        shared=types.SimpleNamespace(array=allocate_shared),
        carray=view_as_array,
        atomic=types.SimpleNamespace(add=add_atomically),
    ),
    experimental: types.SimpleNamespace(inline_ptx=run_inline_ptx),
    libdevice: types.SimpleNamespace(
        double_as_longlong=lambda value: struct.unpack("q", struct.pack("d", value))[0],
        longlong_as_double=lambda bits: struct.unpack("d", struct.pack("q", bits))[0],
    ),
}


@functools.cache
def bind_to_simulator(function):
    """Return a copy of a device function, and of those that it calls, that uses the simulated intrinsics."""
    return replace_dependencies(function, replace_dependency)


def replace_dependency(value):
    if isinstance(value, types.ModuleType):
        return REPLACEMENTS.get(value, value)
    if isinstance(value, numba_types.Number):
        return getattr(np, value.name)
    return bind_to_simulator(value) if isinstance(value, types.FunctionType) else value


def launch(function, block_count, block_size, arguments):
    with np.errstate(all="ignore"):
        Grid(block_count, block_size).run(bind_to_simulator(function), convert_argument(arguments))
