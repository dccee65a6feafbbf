"""The part of CuPy that the CUDA backend uses, on NumPy. Like CuPy, it rejects operations that mix in host arrays."""

import contextlib
import functools
import operator
import types

import numpy as np
import scipy.linalg

MULTIPROCESSOR_COUNT = 2


def unwrap(value, allow_host=False):
    if isinstance(value, DeviceArray):
        return value.values
    if isinstance(value, np.ndarray) and value.ndim and not allow_host:
        raise TypeError("A host array was passed to an operation on the device.")
    if type(value) in (list, tuple):
        return type(value)(unwrap(item, allow_host) for item in value)
    return value


def wrap(value):
    if type(value) in (list, tuple):
        return type(value)(map(wrap, value))
    return DeviceArray(np.asarray(value)) if isinstance(value, np.ndarray | np.generic) else value


def call_on_host(function, *args, **kwargs):
    return wrap(function(*unwrap(args), **{name: unwrap(value) for name, value in kwargs.items()}))


class Device(contextlib.AbstractContextManager):
    id = 0
    compute_capability = "90"
    mem_info = 2**30, 2**30

    def __init__(self, index=0):
        self.attributes = {"MultiProcessorCount": MULTIPROCESSOR_COUNT}

    def __exit__(self, *_):
        pass

    def use(self):
        pass


class Stream(contextlib.AbstractContextManager):
    def __init__(self, non_blocking=False):
        pass

    def __exit__(self, *_):
        pass

    def synchronize(self):
        pass


class DeviceArray(np.lib.mixins.NDArrayOperatorsMixin):
    device = Device()

    def __init__(self, values):
        self.values = values

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        attribute = getattr(self.values, name)
        return functools.partial(call_on_host, attribute) if callable(attribute) else wrap(attribute)

    def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
        return call_on_host(getattr(ufunc, method), *inputs, **kwargs)

    def __array_function__(self, function, _types, args, kwargs):
        return asarray(*args, **kwargs) if function is np.asarray else call_on_host(function, *args, **kwargs)

    def __array__(self, *_, **__):
        raise TypeError("A device array was converted to a host array implicitly.")

    def __dlpack_device__(self):
        return 2, 0

    def __getitem__(self, index):
        return wrap(self.values[unwrap(index, allow_host=True)])

    def __setitem__(self, index, value):
        self.values[unwrap(index, allow_host=True)] = unwrap(value)

    def __iter__(self):
        return map(wrap, self.values)

    def __len__(self):
        return len(self.values)

    def __bool__(self):
        return bool(self.values)

    def __float__(self):
        return float(self.values)

    def __int__(self):
        return int(self.values)

    def __index__(self):
        return operator.index(self.values)

    @property
    def data(self):
        return types.SimpleNamespace(ptr=self.values.ctypes.data)

    def get(self):
        return self.values.copy()

    def set(self, values):
        self.values[...] = values


def asarray(values, dtype=None, order=None):
    copy = None if isinstance(values, DeviceArray) else True
    return wrap(np.array(unwrap(values, allow_host=True), dtype, order=order or "K", copy=copy))


def create_uninitialized(shape, dtype=float):
    """Return an array whose values show up in the results if a kernel reads them before writing."""
    return wrap(np.full(shape, np.nan if np.dtype(dtype).kind == "f" else 2**30, dtype))


@functools.cache
def create_modules():
    """Return the entries of `sys.modules` that stand in for CuPy."""
    cupy = types.ModuleType("cupy")
    cupy.__getattr__ = lambda name: functools.partial(call_on_host, getattr(np, name))
    cupy.__path__ = []
    cupy.__file__ = __file__
    cupy.ndarray = DeviceArray
    cupy.asarray = asarray
    cupy.array = lambda *args, **kwargs: asarray(*args, **kwargs).copy()
    cupy.asnumpy = lambda array: np.array(unwrap(array, allow_host=True))
    cupy.empty = create_uninitialized
    cupy.get_default_memory_pool = lambda: types.SimpleNamespace(free_all_blocks=lambda: None)
    cupy.linalg = types.SimpleNamespace(cholesky=functools.partial(call_on_host, np.linalg.cholesky))
    cupy.cuda = types.SimpleNamespace(
        Device=Device,
        Stream=Stream,
        get_current_stream=Stream,
        using_allocator=contextlib.nullcontext,
        memory=types.SimpleNamespace(OutOfMemoryError=MemoryError),
    )
    linalg = types.SimpleNamespace(solve_triangular=functools.partial(call_on_host, scipy.linalg.solve_triangular))
    cupyx = types.SimpleNamespace(errstate=lambda linalg: contextlib.nullcontext())
    return {"cupy": cupy, "cupyx": cupyx, "cupyx.scipy.linalg": linalg}
