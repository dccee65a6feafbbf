"""Intrinsics for the processor's state: an atomic exchange, a pause while polling, and the handling of subnormals."""

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature

from schuss.backends.cpu.intrinsics import INT32, Definition, Values, define_intrinsic

FLUSH_SUBNORMALS = 0x8040
"""The flush-to-zero and denormals-are-zero bits of x86's control register, MXCSR."""


def _is_x86(builder: ir.IRBuilder) -> bool:
    return str(builder.module.triple).startswith("x86_64")


def _emit_void_call(builder: ir.IRBuilder, name: str, *args: ir.Value) -> None:
    function_type = ir.FunctionType(ir.VoidType(), [arg.type for arg in args])
    builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), args)


@define_intrinsic
def increment_if_equal(_typing: Context, array: types.Array, _index: types.Type, _expected: types.Type) -> Definition:
    """Atomically add 1 to an item of an int64 vector if it equals ``expected``, and return whether it did."""

    def emit_code(context: BaseContext, builder: ir.IRBuilder, _signature: Signature, args: Values) -> ir.Value:
        vector, index, expected = args
        pointer = builder.gep(context.make_array(array)(context, builder, vector).data, [index])
        result = builder.cmpxchg(pointer, expected, builder.add(expected, expected.type(1)), "acq_rel", "acquire")
        return builder.extract_value(result, 1)

    return types.boolean(array, types.intp, types.int64), emit_code


@define_intrinsic
def pause_processor(_typing: Context) -> Definition:
    """On x86, leave the core to its other hardware thread for some cycles."""

    def emit_code(_context: BaseContext, builder: ir.IRBuilder, _signature: Signature, _args: Values) -> None:
        if _is_x86(builder):
            _emit_void_call(builder, "llvm.x86.sse2.pause")

    return types.void(), emit_code


@define_intrinsic
def get_float_control(_typing: Context) -> Definition:
    """Return this thread's MXCSR on x86, where arithmetic on subnormal numbers can be 100 times slower, or else 0."""

    def emit_code(_context: BaseContext, builder: ir.IRBuilder, _signature: Signature, _args: Values) -> ir.Value:
        register = cgutils.alloca_once_value(builder, INT32(0))
        if _is_x86(builder):
            _emit_void_call(builder, "llvm.x86.sse.stmxcsr", builder.bitcast(register, cgutils.voidptr_t))
        return builder.load(register)

    return types.uint32(), emit_code


@define_intrinsic
def set_float_control(_typing: Context, _control: types.Type) -> Definition:
    """Set this thread's MXCSR on x86."""

    def emit_code(_context: BaseContext, builder: ir.IRBuilder, _signature: Signature, args: Values) -> None:
        if _is_x86(builder):
            register = cgutils.alloca_once_value(builder, args[0])
            _emit_void_call(builder, "llvm.x86.sse.ldmxcsr", builder.bitcast(register, cgutils.voidptr_t))

    return types.void(types.uint32), emit_code
