"""The exchange of gradients and weights between the blocks of the fused kernel, with no barrier and no atomic sum.

Each block stores its partial gradient in its own row of a buffer. The warp that owns a column adds those in a fixed
order, updates the weight, and stores it in row 0. The last bit of each stored float64 is the parity of its step, and
a reader polls until that bit matches. A cooperative launch keeps all blocks resident, so the polling ends.
"""

from typing import Any, NamedTuple

from numba_cuda_mlir import cuda
from numba_cuda_mlir.cuda import experimental, libdevice
from numba_cuda_mlir.types import float64

from schuss.backends.cuda.compilation import BLOCK_SIZE, WARP_SIZE
from schuss.backends.cuda.device_functions import sum_lanes

COLUMNS_PER_WARP = 4
"""The columns that a warp owns: one 32-byte sector of each block's row."""


class Exchange(NamedTuple):
    """The device functions for one tiling."""

    send_gradient: Any
    receive_gradient: Any
    receive_weights: Any


def get_thread_index() -> Any:
    return cuda.threadIdx.x & BLOCK_SIZE - 1  # the mask tells the compiler the range, which removes sign tests


def send_value(buffer: int, index: int, value: float, step: int) -> None:
    word = libdevice.double_as_longlong(value) & -2 | (step + 1) & 1
    experimental.inline_ptx("st.relaxed.gpu.global.b64 [%0], %1;", "l", buffer + 8 * index, "l", word)


def _receive_values(buffer: int, start: int, stride: int, stop: int, step: int, values: Any) -> None:
    """Poll for a step's values at ``start``, ``start + stride`` and so on. Those from ``stop`` on are 0."""
    is_pending = 1
    while is_pending:
        is_pending = 0
        for n in range(len(values)):
            index = start + n * stride
            word = (step + 1) & 1
            if index < stop:
                word = experimental.inline_ptx("ld.relaxed.gpu.global.b64 %0, [%1];", "=l", 0, "l", buffer + 8 * index)
            is_pending |= (word ^ (step + 1)) & 1
            values[n] = libdevice.longlong_as_double(word & -2)


def make_exchange(team_size: int, slot_count: int, block_count: int) -> Exchange:
    """Return the functions for teams of ``team_size`` threads that each hold ``slot_count`` columns."""
    padded_width = team_size * slot_count
    group_size = max(team_size, WARP_SIZE)
    columns_per_thread = -(-padded_width // BLOCK_SIZE)
    blocks_per_lane = -(-block_count * COLUMNS_PER_WARP // WARP_SIZE)

    def send_gradient(gradient: Any, group_sums: Any, buffer: int, step: int) -> None:
        """Send the block's sum of its threads' ``gradient``, and reset that to 0."""
        thread = get_thread_index()
        for slot in range(slot_count):
            total = sum_lanes(gradient[slot], team_size, WARP_SIZE)
            gradient[slot] = 0.0
            if thread % WARP_SIZE < team_size:
                group_sums[thread // group_size, slot * team_size + thread % team_size] = total
        cuda.syncthreads()
        for n in range(columns_per_thread):
            column = n * BLOCK_SIZE + thread
            if column < padded_width:
                total = 0.0
                for group in range(BLOCK_SIZE // group_size):
                    total += group_sums[group, column]
                send_value(buffer, (cuda.blockIdx.x + 1) * padded_width + column, total, step)

    def receive_gradient(buffer: int, column: int, step: int) -> float:
        partial_sums = cuda.local.array(blocks_per_lane, float64)
        start = (get_thread_index() % WARP_SIZE // COLUMNS_PER_WARP + 1) * padded_width + column
        stride = WARP_SIZE // COLUMNS_PER_WARP * padded_width
        _receive_values(buffer, start, stride, (block_count + 1) * padded_width, step, partial_sums)
        total = 0.0
        for n in range(blocks_per_lane):
            total += partial_sums[n]
        return sum_lanes(total, COLUMNS_PER_WARP, WARP_SIZE)

    def receive_weights(buffer: int, step: int, shared_weights: Any, weights: Any) -> None:
        thread = get_thread_index()
        received = cuda.local.array(columns_per_thread, float64)
        _receive_values(buffer, thread, BLOCK_SIZE, padded_width, step, received)
        for n in range(columns_per_thread):
            if n * BLOCK_SIZE + thread < padded_width:
                shared_weights[n * BLOCK_SIZE + thread] = received[n]
        cuda.syncthreads()
        for slot in range(slot_count):
            weights[slot] = shared_weights[slot * team_size + thread % team_size]

    return Exchange(send_gradient, receive_gradient, receive_weights)
