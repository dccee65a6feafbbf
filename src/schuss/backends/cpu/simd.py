"""Explicit SIMD loops for short rows, on which the set-up of LLVM's own vectorized loops costs more than it saves.

The vectors are LLVM's portable ones, which it splits to suit the processor.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature

from schuss.backends.cpu.compilation import register_inline
from schuss.backends.cpu.intrinsics import INT32, Definition, Values, define_intrinsic, emit_prefetch

BLOCK_ROWS = 5
BLOCK_BYTES = 64
"""A block of the Gram matrix fills ten 256-bit registers: enough to keep two multiply-add units busy."""

LOOP_VECTOR_WIDTH = 4
COPY_VECTOR_WIDTHS = 8, 2, 1
FUSE_MULTIPLY_ADD = ("contract",)


@contextlib.contextmanager
def emit_loop(
    builder: ir.IRBuilder, start: ir.Value, stop: ir.Value, step: int, *hints: list[Any]
) -> Iterator[ir.Value]:
    """Emit a loop with metadata ``hints``, and yield its index. It has too few iterations to gain from unrolling."""
    with cgutils.for_range_slice(builder, start, stop, start.type(step)) as (index, _):
        yield index
        last_block = builder.block
    loop_id = ir.MDValue(builder.module, [], str(len(builder.module.metadata)))
    loop_id.operands = loop_id, *map(builder.module.add_metadata, (["llvm.loop.unroll.disable"], *hints))
    last_block.terminator.set_metadata("llvm.loop", loop_id)


class _AccessGroup(ir.MDValue):  # type: ignore[misc]
    """A distinct empty metadata node, which llvmlite cannot otherwise write."""

    def descr(self, text: list[str]) -> None:
        text.append("distinct !{}\n")


def vectorize_loop[Args, Sums](body: Callable[[int, Args, Sums], Sums]) -> Callable[[int, int, Args, Sums], Sums]:
    """Return a function of ``(start, stop, args, sums)`` that sets ``sums = body(j, args, sums)`` for each ``j``.

    No iteration may store where another loads or stores. That is not checked, since on a short row the check takes as
    long as the loop.
    """
    register_inline(body)

    def run_loop(
        typing: Context, _start: types.Type, _stop: types.Type, args_type: types.Type, sums_type: types.Type
    ) -> Definition:
        body_type = typing.resolve_value_type(body)
        body_signature = body_type.get_call_type(typing, (types.uintp, args_type, sums_type), {})

        def emit_code(context: BaseContext, builder: ir.IRBuilder, _signature: Signature, args: Values) -> ir.Value:
            start, stop, body_args, initial_sums = args
            sums = cgutils.alloca_once_value(builder, initial_sums)
            access_group = _AccessGroup(builder.module, [], str(len(builder.module.metadata)))
            hints = (
                ["llvm.loop.vectorize.width", INT32(LOOP_VECTOR_WIDTH)],
                ["llvm.loop.interleave.count", INT32(1)],
                ["llvm.loop.parallel_accesses", access_group],
            )
            with emit_loop(builder, start, stop, 1, *hints) as j:
                block = builder.block
                call_body = context.get_function(body_type, body_signature)
                builder.store(call_body(builder, (j, body_args, builder.load(sums))), sums)
                # Inlining passes the access group on to the body's loads and stores.
                for instruction in block.instructions:
                    if isinstance(instruction, ir.CallInstr):
                        instruction.set_metadata("llvm.access.group", access_group)
            return builder.load(sums)

        return sums_type(types.intp, types.intp, args_type, sums_type), emit_code

    return define_intrinsic(run_loop)


class _VectorView:
    """Emits loads and stores of ``width`` adjacent items of a C-ordered array. For a 1-D array, ``row`` is None."""

    def __init__(
        self, context: BaseContext, builder: ir.IRBuilder, array_type: types.Array, array: ir.Value, width: int
    ) -> None:
        self.builder = builder
        self.array = context.make_array(array_type)(context, builder, array)
        self.vector_type = ir.VectorType(context.get_data_type(array_type.dtype), width)
        self.item_bytes = array_type.dtype.bitwidth // 8

    def get_length(self, axis: int) -> ir.Value:
        return self.builder.extract_value(self.array.shape, axis)

    def get_pointer(self, row: ir.Value | None, column: ir.Value, offset: int = 0) -> ir.Value:
        builder = self.builder
        index = column if row is None else builder.add(builder.mul(row, self.get_length(1)), column)
        return builder.gep(self.array.data, [builder.add(index, index.type(offset))])

    def load_vector(self, row: ir.Value | None, column: ir.Value, offset: int = 0) -> ir.Value:
        pointer = self.builder.bitcast(self.get_pointer(row, column, offset), self.vector_type.as_pointer())
        return self.builder.load(pointer, align=self.item_bytes)

    def store_vector(self, vector: ir.Value, row: ir.Value | None, column: ir.Value, offset: int = 0) -> None:
        pointer = self.builder.bitcast(self.get_pointer(row, column, offset), self.vector_type.as_pointer())
        self.builder.store(self.cast_vector(vector), pointer, align=self.item_bytes)

    def cast_vector(self, vector: ir.Value) -> ir.Value:
        """Convert ``vector`` to this array's precision."""
        convert = self.builder.fpext if self.item_bytes == 8 else self.builder.fptrunc
        return convert(vector, self.vector_type)

    def broadcast_scalar(self, scalar: ir.Value) -> ir.Value:
        vector = self.builder.insert_element(self.vector_type(None), scalar, INT32(0))
        return self.builder.shuffle_vector(vector, vector, ir.VectorType(INT32, self.vector_type.count)(None))


@define_intrinsic
def add_gram_block(
    _typing: Context,
    gram: types.Array,
    rows: types.Array,
    _top: types.Type,
    _left: types.Type,
    _added_count: types.Type,
    _row_count: types.Type,
) -> Definition:
    """Add ``x x'`` for ``rows[:added_count]`` to one block of ``gram``, and subtract it for the rest of ``row_count``.

    The block has `BLOCK_ROWS` rows from ``top``, and as many columns from ``left`` as make `BLOCK_BYTES` in ``rows``.
    Both arrays must be padded to hold all of it.
    """
    width = BLOCK_BYTES // 2 // (rows.dtype.bitwidth // 8)
    register_offsets = [(row, column) for row in range(BLOCK_ROWS) for column in (0, width)]

    def emit_code(context: BaseContext, builder: ir.IRBuilder, _signature: Signature, args: Values) -> None:
        gram_view = _VectorView(context, builder, gram, args[0], width)
        rows_view = _VectorView(context, builder, rows, args[1], width)
        top, left, added_count, row_count = args[2:]
        sums = {
            offsets: cgutils.alloca_once_value(builder, rows_view.vector_type(None)) for offsets in register_offsets
        }
        phases = (row_count.type(0), added_count, builder.fadd), (added_count, row_count, builder.fsub)
        for start, stop, combine in phases:
            with emit_loop(builder, start, stop, 1) as row:
                for (row_offset, column_offset), total in sums.items():
                    factor = rows_view.broadcast_scalar(builder.load(rows_view.get_pointer(row, top, row_offset)))
                    values = rows_view.load_vector(row, left, column_offset)
                    product = builder.fmul(factor, values, flags=FUSE_MULTIPLY_ADD)
                    builder.store(combine(builder.load(total), product, flags=FUSE_MULTIPLY_ADD), total)
        for (row_offset, column_offset), total in sums.items():
            gram_row = builder.add(top, top.type(row_offset))
            previous = gram_view.load_vector(gram_row, left, column_offset)
            updated = builder.fadd(previous, gram_view.cast_vector(builder.load(total)))
            gram_view.store_vector(updated, gram_row, left, column_offset)

    return types.void(gram, rows, *[types.intp] * 4), emit_code


def make_output_block_kernels(width: int) -> tuple[Callable[..., tuple[float, ...]], Callable[..., None]]:
    """Return two functions of a sparse row's entries, and of ``width`` adjacent outputs of a C-ordered ``table``.

    ``dot_block(data, indices, start, stop, table, k)`` returns ``data[start:stop] @ table[indices[start:stop], k:]``,
    and ``add_block(data, indices, start, stop, table, k, factors)`` adds the outer product of the entries and
    ``factors[k:]`` to it. Outputs past the end of a row of ``table`` are those of the next row, which must exist.
    They are read, and get a factor of 0.
    """

    @contextlib.contextmanager
    def emit_entry_loop(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values, table: _VectorView
    ) -> Iterator[tuple[ir.Value, ir.Value]]:
        data_type, index_type = signature.args[:2]
        data = _VectorView(context, builder, data_type, args[0], 1)
        indices = _VectorView(context, builder, index_type, args[1], 1)
        with emit_loop(builder, args[2], args[3], 1) as position:
            value = context.cast(
                builder, builder.load(data.get_pointer(None, position)), data_type.dtype, types.float64
            )
            index = builder.load(indices.get_pointer(None, position))
            yield context.cast(builder, index, index_type.dtype, types.uintp), table.broadcast_scalar(value)

    def dot_block(
        _typing: Context,
        data: types.Array,
        indices: types.Array,
        _start: types.Type,
        _stop: types.Type,
        table: types.Array,
        _k: types.Type,
    ) -> Definition:
        def emit_code(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> ir.Value:
            view = _VectorView(context, builder, table, args[4], width)
            total = cgutils.alloca_once_value(builder, view.vector_type(None))
            with emit_entry_loop(context, builder, signature, args, view) as (column, value):
                product = builder.fmul(value, view.load_vector(column, args[5]), flags=FUSE_MULTIPLY_ADD)
                builder.store(builder.fadd(builder.load(total), product, flags=FUSE_MULTIPLY_ADD), total)
            sums = [builder.extract_element(builder.load(total), INT32(lane)) for lane in range(width)]
            return context.make_tuple(builder, signature.return_type, sums)

        return types.UniTuple(types.float64, width)(data, indices, types.intp, types.intp, table, types.intp), emit_code

    def add_block(
        _typing: Context,
        data: types.Array,
        indices: types.Array,
        _start: types.Type,
        _stop: types.Type,
        table: types.Array,
        _k: types.Type,
        factors: types.Array,
    ) -> Definition:
        def emit_code(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> None:
            view = _VectorView(context, builder, table, args[4], width)
            factor_view = _VectorView(context, builder, factors, args[6], 1)
            k = args[5]
            vector = view.vector_type(None)
            for lane in range(width):
                index = builder.add(k, k.type(lane))
                is_output = builder.icmp_signed("<", index, view.get_length(1))
                factor = builder.load(factor_view.get_pointer(None, builder.select(is_output, index, k)))
                vector = builder.insert_element(vector, builder.select(is_output, factor, factor.type(0)), INT32(lane))
            with emit_entry_loop(context, builder, signature, args, view) as (column, value):
                product = builder.fmul(value, vector, flags=FUSE_MULTIPLY_ADD)
                view.store_vector(
                    builder.fadd(view.load_vector(column, k), product, flags=FUSE_MULTIPLY_ADD), column, k
                )

        return types.void(data, indices, types.intp, types.intp, table, types.intp, factors), emit_code

    return define_intrinsic(dot_block), define_intrinsic(add_block)


@define_intrinsic
def copy_centered_row(
    _typing: Context,
    X: types.Array,
    center: types.Array,
    out: types.Array,
    _row: types.Type,
    _out_row: types.Type,
    _factor: types.Type,
) -> Definition:
    """Set ``out[out_row]`` to ``(X[row] - center) * factor``, and prefetch ``X[row + len(out)]``."""

    def emit_code(context: BaseContext, builder: ir.IRBuilder, _signature: Signature, args: Values) -> None:
        row, out_row, factor = args[3:]
        start = row.type(0)
        for width in COPY_VECTOR_WIDTHS:
            X_view = _VectorView(context, builder, X, args[0], width)
            center_view = _VectorView(context, builder, center, args[1], width)
            out_view = _VectorView(context, builder, out, args[2], width)
            stop = builder.and_(X_view.get_length(1), start.type(-width))  # rounds down to a multiple of width
            with emit_loop(builder, start, stop, width) as j:
                values = center_view.cast_vector(X_view.load_vector(row, j))
                centered = builder.fsub(values, center_view.load_vector(None, j))
                out_view.store_vector(builder.fmul(centered, center_view.broadcast_scalar(factor)), out_row, j)
                emit_prefetch(builder, X_view.get_pointer(builder.add(row, out_view.get_length(0)), j))
            start = stop

    return types.void(X, center, out, types.intp, types.intp, types.float64), emit_code
