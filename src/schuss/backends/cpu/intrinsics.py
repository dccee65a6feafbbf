"""What the CPU kernels need and Numba lacks: prefetching, raw pointers, calls by address, and atomic loads and stores.

An intrinsic receives the Numba types of its arguments. It returns its signature, and a function that emits its LLVM IR.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

from schuss.backends.cpu.compilation import JIT_OPTIONS

type Values = Sequence[ir.Value]
type Definition = tuple[Signature, Callable[[BaseContext, ir.IRBuilder, Signature, Values], ir.Value | None]]

CACHE_LINE_BYTES = 64
PREFETCH_BYTES = 1024
"""The longest prefix of a row to prefetch. The hardware prefetcher follows the rest."""

INT32 = ir.IntType(32)


def define_intrinsic(define: Callable[..., Definition]) -> Callable[..., Any]:
    """Apply Numba's ``intrinsic``, which has no type annotations."""
    function: Callable[..., Any] = intrinsic(define)
    return function


def emit_prefetch(builder: ir.IRBuilder, pointer: ir.Value, is_nontemporal: bool = False) -> None:
    """Emit a prefetch of the cache line at ``pointer``."""
    function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, INT32, INT32, INT32])
    function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
    is_write = INT32(0)
    locality = INT32(0 if is_nontemporal else 3)
    is_data = INT32(1)
    builder.call(function, [builder.bitcast(pointer, cgutils.voidptr_t), is_write, locality, is_data])


def _emit_item_pointer(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> ir.Value:
    """Return a pointer to the item of the array ``args[0]`` at the flat index ``args[1]``."""
    array = context.make_array(signature.args[0])(context, builder, args[0])
    return builder.gep(array.data, [args[1]])


@define_intrinsic
def prefetch_items(
    _typing: Context, array: types.Array, _index: types.Type, _count: types.Type, _is_nontemporal: types.Type
) -> Definition:
    """Prefetch ``count`` items of ``array``, at most `PREFETCH_BYTES`, from a flat ``index`` that need not be valid.

    A non-temporal prefetch, for data that is read only once, leaves the outer caches to data that is reused.
    """
    item_bytes = array.dtype.bitwidth // 8

    def emit_code(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> None:
        _, _, count, is_nontemporal = args
        index_type = count.type
        first_byte = builder.bitcast(_emit_item_pointer(context, builder, signature, args), cgutils.voidptr_t)
        max_item = index_type(PREFETCH_BYTES // item_bytes - 1)
        last_item = builder.sub(count, index_type(1))
        last_item = builder.select(builder.icmp_signed("<", last_item, max_item), last_item, max_item)
        last_offset = builder.mul(last_item, index_type(item_bytes))
        line_bytes = index_type(CACHE_LINE_BYTES)
        with builder.if_else(is_nontemporal) as branches:
            for branch, is_nontemporal_branch in zip(branches, (True, False), strict=True):
                with branch:
                    # A trip count that depended on the alignment of the first item would be mispredicted.
                    with cgutils.for_range_slice(builder, index_type(0), last_offset, line_bytes) as (offset, _):
                        emit_prefetch(builder, builder.gep(first_byte, [offset]), is_nontemporal_branch)
                    emit_prefetch(builder, builder.gep(first_byte, [last_offset]), is_nontemporal_branch)

    return types.void(array, types.intp, types.intp, types.boolean), emit_code


@define_intrinsic
def view_vector(_typing: Context, pointer: types.CPointer, _start: types.Type, _length: types.Type) -> Definition:
    """Return ``pointer[start:start + length]`` as an array. Unlike ``carray``, this needs no runtime of Numba's."""
    array_type = types.Array(pointer.dtype, 1, "C")

    def emit_code(context: BaseContext, builder: ir.IRBuilder, _signature: Signature, args: Values) -> ir.Value:
        base, start, length = args
        array = context.make_array(array_type)(context, builder)
        item_bytes = context.get_constant(types.intp, pointer.dtype.bitwidth // 8)
        data = builder.gep(base, [start])
        context.populate_array(
            array, data=data, shape=[length], strides=[item_bytes], itemsize=item_bytes, meminfo=None
        )
        return array._getvalue()

    return array_type(pointer, types.intp, types.intp), emit_code


def _make_indirect_call(result_type: types.Type) -> Callable[..., Any]:
    """Return an intrinsic that calls a C function by address. It passes each array as a pointer to its data."""

    def call_function(_typing: Context, address_type: types.Type, argument_types: types.BaseTuple) -> Definition:
        def emit_code(context: BaseContext, builder: ir.IRBuilder, _signature: Signature, args: Values) -> ir.Value:
            address, arguments = args
            values = []
            for value_type, value in zip(argument_types, cgutils.unpack_tuple(builder, arguments), strict=True):
                is_array = isinstance(value_type, types.Array)
                values.append(context.make_array(value_type)(context, builder, value).data if is_array else value)
            return_type = ir.VoidType() if result_type is types.void else context.get_value_type(result_type)
            function_type = ir.FunctionType(return_type, [value.type for value in values])
            result = builder.call(builder.inttoptr(address, function_type.as_pointer()), values)
            return None if result_type is types.void else result

        return result_type(address_type, argument_types), emit_code

    return define_intrinsic(call_function)


call_void_function = _make_indirect_call(types.void)
"""``call_void_function(address, arguments)`` calls a C function with a tuple of numbers and arrays."""

call_float_function = _make_indirect_call(types.float64)
"""The same for a function that returns a float64."""


def export_function(function: Callable[..., float], signature: Signature) -> Callable[[], int]:
    """Return an intrinsic that gives the address of ``function``, for `call_float_function`. An exception yields NaN.

    Numba's own wrapper for C returns the result through memory, which adds 5% to an update on a short row.
    """

    def get_address(_typing: Context) -> Definition:
        dispatcher = numba.njit(signature, forceinline=True, no_cpython_wrapper=True, **JIT_OPTIONS)(function)

        def emit_code(context: BaseContext, builder: ir.IRBuilder, _signature: Signature, _args: Values) -> ir.Value:
            compiled = dispatcher.overloads[signature.args]
            context.add_linking_libs([compiled.library])
            wrapper_type = ir.FunctionType(ir.DoubleType(), list(map(context.get_value_type, signature.args)))
            wrapper = ir.Function(builder.module, wrapper_type, f"{builder.function.name}.exported")
            body = ir.IRBuilder(wrapper.append_basic_block())
            status, value = context.call_internal_no_propagate(body, compiled.fndesc, signature, wrapper.args)
            body.ret(body.select(status.is_error, ir.DoubleType()(math.nan), value))
            return builder.ptrtoint(wrapper, cgutils.intp_t)

        return types.intp(), emit_code

    return define_intrinsic(get_address)


@define_intrinsic
def store_release(_typing: Context, array: types.Array, _index: types.Type, _value: types.Type) -> Definition:
    """Store ``value`` in an int64 ``array``, with release ordering."""

    def emit_code(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> None:
        builder.store_atomic(args[2], _emit_item_pointer(context, builder, signature, args), "release", align=8)

    return types.void(array, types.intp, types.int64), emit_code


@define_intrinsic
def load_acquire(_typing: Context, array: types.Array, _index: types.Type) -> Definition:
    """Load from an int64 ``array``, with acquire ordering: stores before its `store_release` are then visible."""

    def emit_code(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> ir.Value:
        return builder.load_atomic(_emit_item_pointer(context, builder, signature, args), "acquire", align=8)

    return types.int64(array, types.intp), emit_code
