"""The matrix product of one panel of `PANEL_WIDTH` columns, and the transpose of a square block, in explicit SIMD.

BLAS would repack both operands in every call, which costs as much as the product at the size of a mini-batch.
"""

import functools
from collections.abc import Sequence
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature

from schuss.backends.cpu.compilation import compile_callback
from schuss.backends.cpu.intrinsics import INT32, Definition, Values, define_intrinsic
from schuss.backends.cpu.loss_kernels import Pointer
from schuss.backends.cpu.simd import FUSE_MULTIPLY_ADD, emit_loop
from schuss.network.architecture import PANEL_WIDTH

# The bits of a product's ``mode``.
STORE = 0
ACCUMULATE = 1
"""Add the product to the values in ``out``."""
RECTIFY = 2
"""Replace negative results by 0."""
GATE = 4
"""Multiply a result by ``scale`` where ``gate`` is positive, and otherwise by 0."""

TRANSPOSE_WIDTH = 8
TRANSPOSE_STAGES = (
    (1, [0, 8, 1, 9, 4, 12, 5, 13], [2, 10, 3, 11, 6, 14, 7, 15]),
    (2, [0, 1, 8, 9, 4, 5, 12, 13], [2, 3, 10, 11, 6, 7, 14, 15]),
    (4, [0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15]),
)
"""For each stage, the distance between the two rows that it shuffles, and the masks of the two results."""

TRANSPOSED_ROW_ORDER = (0, 2, 1, 3, 4, 6, 5, 7)
"""The row of the transpose that each vector holds after those stages."""


def _count_accumulator_rows(item_bytes: int) -> int:
    """Return the rows of a panel that fit in twelve vector registers, enough to keep two multiply-add units busy."""
    register_bytes = 64 if llvm.get_host_cpu_features().get("avx512f") else 32
    return 12 * register_bytes // (PANEL_WIDTH * item_bytes)


def _cast_to_vector(builder: ir.IRBuilder, pointer: ir.Value, index: ir.Value, vector_type: ir.VectorType) -> ir.Value:
    """Return a pointer to the vector that starts at ``pointer[index]``."""
    return builder.bitcast(builder.gep(pointer, [index]), vector_type.as_pointer())


def _emit_broadcast(builder: ir.IRBuilder, scalar: ir.Value, vector_type: ir.VectorType) -> ir.Value:
    vector = builder.insert_element(vector_type(None), scalar, INT32(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(INT32, vector_type.count)(None))


def _emit_rows(builder: ir.IRBuilder, args: Values, first_row: ir.Value, row_count: int) -> None:
    """Emit the product for ``row_count`` rows from ``first_row``, with the sums in registers."""
    out, out_stride, left, row_stride, depth_stride, right, right_stride, depth, mode, gate, scale = args
    index_type = depth.type
    vector_type = ir.VectorType(scale.type, PANEL_WIDTH)
    zeros = vector_type(None)
    rows = [builder.add(first_row, index_type(i)) for i in range(row_count)]
    out_pointers = [_cast_to_vector(builder, out, builder.mul(row, out_stride), vector_type) for row in rows]
    sums = [cgutils.alloca_once_value(builder, zeros) for _ in rows]

    def branch_on_mode(bit: int) -> Any:
        return builder.if_then(cgutils.is_not_null(builder, builder.and_(mode, index_type(bit))))

    with branch_on_mode(ACCUMULATE):
        for total, pointer in zip(sums, out_pointers, strict=True):
            builder.store(builder.load(pointer, align=1), total)
    with emit_loop(builder, index_type(0), depth, 1) as k:
        values = builder.load(_cast_to_vector(builder, right, builder.mul(k, right_stride), vector_type), align=1)
        column = builder.gep(left, [builder.mul(k, depth_stride)])
        for total, row in zip(sums, rows, strict=True):
            factor = builder.load(builder.gep(column, [builder.mul(row, row_stride)]))
            product = builder.fmul(_emit_broadcast(builder, factor, vector_type), values, flags=FUSE_MULTIPLY_ADD)
            builder.store(builder.fadd(builder.load(total), product, flags=FUSE_MULTIPLY_ADD), total)
    with branch_on_mode(RECTIFY):
        for total in sums:
            value = builder.load(total)
            builder.store(builder.select(builder.fcmp_ordered("<", value, zeros), zeros, value), total)
    with branch_on_mode(GATE):
        for total, row in zip(sums, rows, strict=True):
            gates = builder.load(_cast_to_vector(builder, gate, builder.mul(row, out_stride), vector_type), align=1)
            value = builder.fmul(builder.load(total), _emit_broadcast(builder, scale, vector_type))
            builder.store(builder.select(builder.fcmp_ordered(">", gates, zeros), value, zeros), total)
    for total, pointer in zip(sums, out_pointers, strict=True):
        builder.store(builder.load(total), pointer, align=1)


def _make_row_product(row_counts: Sequence[int]) -> Any:
    """Return an intrinsic of ``(first_row, row_count, arguments)``, for a ``row_count`` among ``row_counts``."""

    def multiply_rows(_typing: Context, _first: types.Type, _count: types.Type, arguments: types.Type) -> Definition:
        def emit_code(_context: BaseContext, builder: ir.IRBuilder, _signature: Signature, args: Values) -> None:
            first_row, row_count, packed = args
            operands = cgutils.unpack_tuple(builder, packed)
            for count in row_counts:
                with builder.if_then(builder.icmp_signed("==", row_count, row_count.type(count))):
                    _emit_rows(builder, operands, first_row, count)

        return types.void(types.intp, types.intp, arguments), emit_code

    return define_intrinsic(multiply_rows)


@functools.cache
def compile_product(dtype: str, max_rows: int | None = None) -> Any:
    """Return the callback that sets ``out[i, :16]`` to ``sum_k left[i, k] * right[k, :16]`` for ``row_count`` rows.

    Strides count items, and ``gate`` has the stride of ``out``. Each sum runs in the order of ``k``, so the result does
    not depend on how rows are divided among calls, or on ``max_rows``, the rows that are computed together.
    """
    scalar = getattr(types, dtype)
    block_rows = max_rows or _count_accumulator_rows(scalar.bitwidth // 8)
    multiply_rows = _make_row_product(range(1, block_rows + 1))

    def multiply_panel(
        out: Pointer,
        out_stride: int,
        left: Pointer,
        row_stride: int,
        depth_stride: int,
        right: Pointer,
        right_stride: int,
        row_count: int,
        depth: int,
        mode: int,
        gate: Pointer,
        scale: float,
    ) -> None:
        operands = out, out_stride, left, row_stride, depth_stride, right, right_stride, depth, mode, gate, scale
        row = 0
        while row < row_count:
            # Too few rows leave the multiply-add units idle, so the last two blocks share their rows evenly.
            remaining = row_count - row
            count = block_rows if remaining >= 2 * block_rows else (remaining + 1) >> 1
            if remaining <= block_rows:
                count = remaining
            multiply_rows(row, count, operands)
            row += count

    pointer = types.CPointer(scalar)
    size = types.intp
    signature = types.void(pointer, size, pointer, size, size, pointer, size, size, size, size, pointer, scalar)
    return compile_callback(multiply_panel, signature, f"{dtype} {block_rows}", cache=True)


@define_intrinsic
def transpose_block(_typing: Context, source: types.Array, destination: types.Array) -> Definition:
    """Write the transpose of the `PANEL_WIDTH` square block at the start of one vector to the start of another."""

    def emit_code(context: BaseContext, builder: ir.IRBuilder, _signature: Signature, args: Values) -> None:
        source_data = context.make_array(source)(context, builder, args[0]).data
        destination_data = context.make_array(destination)(context, builder, args[1]).data
        vector_type = ir.VectorType(context.get_data_type(source.dtype), TRANSPOSE_WIDTH)
        mask_type = ir.VectorType(INT32, TRANSPOSE_WIDTH)

        def get_pointer(data: ir.Value, row: int, column: int) -> ir.Value:
            return _cast_to_vector(builder, data, INT32(row * PANEL_WIDTH + column), vector_type)

        for top in range(0, PANEL_WIDTH, TRANSPOSE_WIDTH):
            for left in range(0, PANEL_WIDTH, TRANSPOSE_WIDTH):
                rows = [builder.load(get_pointer(source_data, top + i, left), align=1) for i in range(TRANSPOSE_WIDTH)]
                for distance, *masks in TRANSPOSE_STAGES:
                    rows = [
                        builder.shuffle_vector(
                            rows[i & ~distance], rows[i | distance], mask_type(masks[bool(i & distance)])
                        )
                        for i in range(TRANSPOSE_WIDTH)
                    ]
                for i, row in zip(TRANSPOSED_ROW_ORDER, rows, strict=True):
                    builder.store(row, get_pointer(destination_data, left + i, top), align=1)

    return types.void(source, destination), emit_code
