"""Kernels that make one pass over a list of rows."""

from typing import Any

from numba_cuda_mlir import cuda

from schuss.backends.cuda.compilation import WARP_SIZE, cache_factory
from schuss.backends.cuda.device_functions import (
    LabelArgs,
    Layout,
    MatrixArgs,
    add_warp_sum,
    make_accessors,
    make_accumulate_function,
    make_loss_function,
    make_score_function,
)
from schuss.backends.cuda.launching import Kernel
from schuss.formulas.losses import Loss
from schuss.formulas.shuffling import permute_index


@cache_factory
def make_score_kernel(layout: Layout) -> Kernel:
    return Kernel(make_score_function(layout), (layout,))


@cache_factory
def make_accumulate_kernel(layout: Layout) -> Kernel:
    accumulate = make_accumulate_function(layout)
    output_count = layout.output_count

    def accumulate_rows(X: MatrixArgs, rows: Any, row_count: int, factors: Any, totals: Any, copy_count: int) -> None:
        """Warps add to different copies of the totals, which reduces contention on frequent columns."""
        copy_index = cuda.grid(1) // WARP_SIZE % copy_count
        accumulate(X, rows, row_count, factors, totals + copy_index * output_count * (X.width + 1))

    return Kernel(accumulate_rows, (layout,))


@cache_factory
def make_loss_kernel(loss_type: type[Loss], output_count: int) -> Kernel:
    evaluate_loss = make_loss_function(loss_type, output_count)

    def sum_loss(loss: Any, labels: LabelArgs, row_count: int, scores: Any, out: Any, total: Any) -> None:
        add_warp_sum(total, 0, evaluate_loss(loss, labels, 0, row_count, scores, out))

    return Kernel(sum_loss, (loss_type, output_count))


@cache_factory
def make_gather_kernel(layout: Layout) -> Kernel:
    get_range, get_column, _ = make_accessors(layout)
    team_size = layout.team_size

    def gather_columns(X: MatrixArgs, rows: Any, row_count: int, slots: Any, out: Any, row_stride: int) -> None:
        """Store each non-zero whose column has a slot. With a ``row_stride`` of 0, any one row's value is stored."""
        for position in range(cuda.grid(1) // team_size, row_count, cuda.gridsize(1) // team_size):
            start, stop = get_range(X, rows[position])
            for entry in range(start + cuda.grid(1) % team_size, stop, team_size):
                slot = slots[get_column(X, start, entry)]
                if slot >= 0 and X.data[entry] != 0 and (row_stride > 0 or out[slot] == 0):
                    out[position * row_stride + slot] = X.data[entry]

    return Kernel(gather_columns, (layout,))


@Kernel
def scramble_indices(keys: Any, bit_count: Any, count: int, out: Any) -> None:
    index: Any
    for index in range(cuda.grid(1), count, cuda.gridsize(1)):
        out[index] = permute_index(index, keys, (1 << bit_count) - 1, bit_count // 2)
