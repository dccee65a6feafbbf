"""How the fused kernel divides a batch into tiles of rows, and the device functions that load and process a tile."""

from typing import Any, NamedTuple, Self

from numba_cuda_mlir import cuda
from numba_cuda_mlir.types import float32, float64

from schuss.backends.cuda.compilation import BLOCK_SIZE, WARP_SIZE, WARPS_PER_BLOCK
from schuss.backends.cuda.device_functions import LabelArgs, MatrixArgs, make_target_function, read_strided, sum_lanes
from schuss.backends.cuda.exchange import COLUMNS_PER_WARP, get_thread_index
from schuss.backends.cuda.launching import count_multiprocessors
from schuss.formulas.losses import Loss

MAX_SLOT_COUNT = 9
PREFETCH_BYTES = 160
"""How much of the matrix a thread loads one tile ahead."""

SMALL_GRID_BLOCKS = 32
"""The grid for batches that fit in one tile of so many blocks, which exchange their sums sooner than a full grid."""


class Tiling(NamedTuple):
    """A team of ``team_size`` threads takes ``depth`` rows at a time, and each thread ``slot_count`` of the columns."""

    is_float32: bool
    team_size: int
    slot_count: int
    depth: int
    block_count: int

    @property
    def padded_width(self) -> int:
        """The columns, the intercept's column of ones, and padding."""
        return self.team_size * self.slot_count

    @property
    def tile_size(self) -> int:
        """The rows that a block takes at a time."""
        return BLOCK_SIZE // self.team_size * self.depth

    @property
    def storage_type(self) -> Any:
        return float32 if self.is_float32 else float64

    @classmethod
    def select(cls, width: int, itemsize: int, batch_size: int) -> Self | None:
        """Return the tiling for these batches, or None if the rows are too wide for the fused kernel."""
        team_size = max(4 if width < 8 else 8, 1 << (width // MAX_SLOT_COUNT).bit_length())
        team_count = BLOCK_SIZE // team_size
        slot_count = width // team_size + 1
        min_block_count = -(-team_size * slot_count // (COLUMNS_PER_WARP * WARPS_PER_BLOCK))
        block_count = count_multiprocessors()
        if not team_count or min_block_count > block_count:
            return None
        if max(batch_size / team_count, min_block_count) <= SMALL_GRID_BLOCKS:
            block_count = min(block_count, SMALL_GRID_BLOCKS)
        max_depth = min(team_size, 1 << (PREFETCH_BYTES // (slot_count * itemsize)).bit_length() - 1)
        depth = 1 << ((batch_size - 1) // (team_count * block_count)).bit_length()
        return cls(itemsize == 4, team_size, slot_count, min(depth, max_depth), block_count)


class TileLoader(NamedTuple):
    """Device functions that take a cursor: the start of a batch in the order, and the grid's offset within it."""

    advance_cursor: Any
    load_indices: Any
    load_rows: Any
    load_label: Any


def make_tile_loader(tiling: Tiling) -> TileLoader:
    _, team_size, slot_count, depth, block_count = tiling
    tile_size = tiling.tile_size
    storage_type = tiling.storage_type

    def advance_cursor(cursor: Any, batch_size: int) -> Any:
        offset = cursor[1] + block_count * tile_size
        return (cursor[0], offset) if offset < batch_size else (cursor[0] + batch_size, 0)

    def locate_row(cursor: Any, r: int, batch_size: int, row_count: int) -> Any:
        """Return the position of the team's row ``r`` in the order, clamped to the batch, and whether it is inside."""
        offset = cuda.blockIdx.x * tile_size + r * (BLOCK_SIZE // team_size) + get_thread_index() // team_size
        position = cursor[0] + cursor[1] + offset
        stop = min(cursor[0] + batch_size, row_count)
        return min(position, stop - 1), position < stop

    def load_indices(order: Any, cursor: Any, batch_size: int, row_count: int, rows: Any) -> None:
        for r in range(depth):
            rows[r] = order[locate_row(cursor, r, batch_size, row_count)[0]]

    def load_rows(X: MatrixArgs, rows: Any, out: Any) -> None:
        lane = get_thread_index() % team_size
        for r in range(depth):
            start = rows[r] * X.width + lane
            for slot in range(slot_count):
                is_stored = slot < slot_count - 1 or slot * team_size + lane < X.width
                out[r, slot] = X.data[start + slot * team_size] if is_stored else storage_type(0)

    def load_label(labels: LabelArgs, cursor: Any, batch_size: int, row_count: int) -> Any:
        """Return the position, validity, target, weight and offset of the team's row ``lane % depth``."""
        position, is_valid = locate_row(cursor, get_thread_index() % team_size % depth, batch_size, row_count)
        target = read_strided(labels.target, 0, position)
        weight = read_strided(labels.weight, 0, position)
        return position, is_valid, target, weight, read_strided(labels.offset, 0, position)

    return TileLoader(advance_cursor, load_indices, load_rows, load_label)


def make_tile_gradient_function(tiling: Tiling, loss_type: type[Loss], compute_type: Any) -> Any:
    """Return the function that adds a tile's rows, times the loss's derivatives, to each thread's gradient."""
    _, team_size, slot_count, depth, _ = tiling
    warps_per_team = max(1, team_size // WARP_SIZE)
    level_count = depth.bit_length() - 1
    compute_derivative = loss_type.slope
    get_target = make_target_function(loss_type, 1)

    def synchronize_team() -> None:
        if team_size > WARP_SIZE:
            cuda.syncthreads()
        else:
            cuda.syncwarp()

    def score_tile(x: Any, weights: Any) -> float:
        """Return a warp's part of the score of row ``lane % depth``. Each shuffle level halves a lane's rows."""
        sums = cuda.local.array(depth, compute_type)
        for r in range(depth):
            sums[r] = 0.0
            for slot in range(slot_count):
                sums[r] += x[r, slot] * weights[slot]
        for level in range(level_count):
            for pair in range(depth // 2):
                if pair < depth >> level + 1:
                    even, odd = sums[2 * pair], sums[2 * pair + 1]
                    keeps_odd = get_thread_index() >> level & 1
                    received = cuda.shfl_xor_sync(0xFFFFFFFF, even if keeps_odd else odd, 1 << level)
                    sums[pair] = received + (odd if keeps_odd else even)
        return sum_lanes(sums[0], depth, team_size)

    def add_tile_gradient(x: Any, weights: Any, loss: Any, label: Any, scores: Any, gradient: Any, shared: Any) -> None:
        """Lane ``r`` of a team evaluates the loss for the team's row ``r``, and stores its score in ``scores``."""
        partial_scores, derivatives = shared
        first_row = get_thread_index() // team_size * depth
        lane = get_thread_index() % team_size
        score = float64(score_tile(x, weights))
        if warps_per_team > 1 and lane % WARP_SIZE < depth:
            partial_scores[first_row + lane % WARP_SIZE, lane // WARP_SIZE] = score
        synchronize_team()
        if lane < depth:
            position, is_valid, target, weight, offset = label
            for warp in range(1, warps_per_team):
                score += partial_scores[first_row + lane, warp]
            derivative = weight * compute_derivative(loss, score + offset, get_target(target, 0))
            derivatives[first_row + lane] = derivative if is_valid else 0.0
            if is_valid:
                scores[position] = score
        synchronize_team()
        for slot in range(slot_count):
            tile_sum = compute_type(0)
            for r in range(depth):
                tile_sum += derivatives[first_row + r] * x[r, slot]
            gradient[slot] += tile_sum

    return add_tile_gradient
