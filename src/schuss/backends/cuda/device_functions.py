"""Device functions in which a whole grid processes a list of rows: scores, losses, and weighted sums of the rows.

An array over rows has shape ``(output_count, row_count)``, and one over columns ``(output_count, width + 1)``. A
strided array is a pointer and its two strides, so that a constant needs no memory. The arithmetic is in float64.
"""

from typing import Any, Literal, NamedTuple

from numba_cuda_mlir import cuda
from numba_cuda_mlir.types import float64, int64

from schuss.backends.cuda.compilation import WARP_SIZE, cache_factory
from schuss.formulas.losses import Loss, get_curvature_function
from schuss.formulas.multinomial import compute_softmax_loss

MAX_CHUNK_SIZE = 16
"""The most outputs whose sums a thread keeps in registers at once."""

ROW_UNROLL = 4
COLUMN_UNROLL = 8
"""The entries of a row, or of a column, that a thread loads before it uses the first, to hide memory latency."""

Transform = Literal["identity", "square", "powers"]


class MatrixArgs(NamedTuple):
    """A matrix as a kernel argument. ``indices`` and ``indptr`` are unused if it is dense.

    ``shifts`` holds the per-column constants of a `Transform`.
    """

    data: Any
    indices: Any
    indptr: Any
    width: int
    shifts: Any


class Layout(NamedTuple):
    """The compile-time parameters of a kernel. A team of ``team_size`` threads shares a row.

    ``transform`` replaces each entry ``x``: ``"square"`` by ``(x - a) (x - a - b)``, with ``a`` and ``b`` from the
    two rows of ``shifts``; ``"powers"`` by the powers 0, 1 and 2 of ``x - a`` as three outputs, if ``x`` is not 0.
    """

    is_sparse: bool
    output_count: int
    team_size: int
    transform: Transform = "identity"

    @property
    def chunk_size(self) -> int:
        chunk_count = -(-self.output_count // MAX_CHUNK_SIZE)
        return -(-self.output_count // chunk_count)


class StridedArray(NamedTuple):
    pointer: Any
    output_stride: int
    row_stride: int


class LabelArgs(NamedTuple):
    """The targets, weights and offsets of a list of rows, in the order of that list."""

    target: StridedArray
    weight: StridedArray
    offset: StridedArray


def read_strided(array: Any, output: int, position: int) -> Any:
    return array[0][output * array[1] + position * array[2]]


def sum_lanes(value: float, low: int, high: int) -> float:
    """Return the sum over the lanes of a warp whose indices differ only in the bits from ``low`` to below ``high``."""
    for level in range(5):
        if low <= 1 << level < high:
            value += cuda.shfl_xor_sync(0xFFFFFFFF, value, 1 << level)
    return value


def add_atomically(totals: Any, index: int, value: float) -> None:
    if value != 0:
        cuda.atomic.add(cuda.carray(totals + index, 1), 0, value)


def add_warp_sum(totals: Any, index: int, value: float) -> None:
    """Add the values of a whole warp, with one atomic operation."""
    value = sum_lanes(value, 1, WARP_SIZE)
    if cuda.threadIdx.x % WARP_SIZE == 0:
        add_atomically(totals, index, value)


@cache_factory
def make_accessors(layout: Layout) -> tuple[Any, Any, Any]:
    """Return the functions that give a row's range in ``data``, an entry's column, and its transformed value."""
    is_sparse = layout.is_sparse
    is_square = layout.transform == "square"
    is_powers = layout.transform == "powers"

    def get_range(X: MatrixArgs, row: int) -> tuple[int, int]:
        if is_sparse:
            return X.indptr[row] + 0, X.indptr[row + 1] + 0  # adding 0 widens int32 to int64
        return row * X.width, (row + 1) * X.width

    def get_column(X: MatrixArgs, start: int, entry: int) -> int:
        return X.indices[entry] + 0 if is_sparse else entry - start

    def transform_entry(X: MatrixArgs, column: int, x: float, output: int) -> Any:
        if is_square:
            return (x - X.shifts[column]) * (x - X.shifts[column] - X.shifts[X.width + 1 + column])
        if is_powers:
            deviation = x - X.shifts[column]
            return 0.0 if x == 0 else 1.0 if output == 0 else deviation if output == 1 else deviation * deviation
        return x

    return get_range, get_column, transform_entry


@cache_factory
def make_score_function(layout: Layout) -> Any:
    """Return the function that stores ``weights @ row + intercepts`` for each listed row."""
    get_range, get_column, transform_entry = make_accessors(layout)
    output_count = layout.output_count
    team_size = layout.team_size
    chunk_size = layout.chunk_size

    def compute_scores(X: MatrixArgs, rows: Any, row_count: int, weights: Any, intercepts: Any, scores: Any) -> None:
        sums = cuda.local.array(chunk_size, float64)
        values = cuda.local.array(ROW_UNROLL, float64)
        columns = cuda.local.array(ROW_UNROLL, int64)
        thread = cuda.grid(1)
        lane = thread % team_size
        warp_position = thread // WARP_SIZE * (WARP_SIZE // team_size)
        while warp_position < row_count:  # the whole warp iterates together, for its shuffles
            position = warp_position + thread % WARP_SIZE // team_size
            start, stop = get_range(X, rows[min(position, row_count - 1)])
            for first_output in range(0, output_count, chunk_size):
                for k in range(chunk_size):
                    sums[k] = 0.0
                for first_entry in range(start + lane, stop, ROW_UNROLL * team_size):
                    for n in range(ROW_UNROLL):
                        entry = min(first_entry + n * team_size, stop - 1)
                        columns[n] = get_column(X, start, entry)
                        values[n] = X.data[entry]
                    for n in range(ROW_UNROLL):
                        mask = 1.0 if first_entry + n * team_size < stop else 0.0
                        x = transform_entry(X, columns[n], values[n], 0) * mask
                        for k in range(chunk_size):
                            sums[k] += x * weights[min(first_output + k, output_count - 1) * (X.width + 1) + columns[n]]
                for k in range(chunk_size):
                    total = sum_lanes(sums[k], 1, team_size)
                    output = first_output + k
                    if lane == 0 and position < row_count and output < output_count:
                        scores[output * row_count + position] = total + intercepts[output]
            warp_position += cuda.gridsize(1) // team_size

    return compute_scores


@cache_factory
def make_accumulate_function(layout: Layout) -> Any:
    """Return the function that adds the rows, with a 1 appended, times strided ``factors`` to ``totals``."""
    get_range, get_column, transform_entry = make_accessors(layout)
    output_count = layout.output_count
    team_size = layout.team_size
    chunk_size = layout.chunk_size

    def accumulate_sparse(X: MatrixArgs, rows: Any, row_count: int, factors: Any, totals: Any) -> None:
        for position in range(cuda.grid(1) // team_size, row_count, cuda.gridsize(1) // team_size):
            start, stop = get_range(X, rows[position])
            for entry in range(start + cuda.grid(1) % team_size, stop + 1, team_size):
                column, x = (get_column(X, start, entry), float64(X.data[entry])) if entry < stop else (X.width, 1.0)
                for k in range(output_count):
                    term = transform_entry(X, column, x, k) * read_strided(factors, k, position)
                    add_atomically(totals, k * (X.width + 1) + column, term)

    def accumulate_dense(X: MatrixArgs, rows: Any, row_count: int, factors: Any, totals: Any) -> None:
        """Each task sums one column over one segment of the rows."""
        sums = cuda.local.array(chunk_size, float64)
        values = cuda.local.array(COLUMN_UNROLL, float64)
        segment_count = max(1, min(cuda.gridsize(1) // (X.width + 1), row_count // COLUMN_UNROLL))
        segment_size = (row_count + segment_count - 1) // segment_count
        for task in range(cuda.grid(1), segment_count * (X.width + 1), cuda.gridsize(1)):
            column = task % (X.width + 1)
            start = task // (X.width + 1) * segment_size
            stop = min(start + segment_size, row_count)
            for first_output in range(0, output_count, chunk_size):
                for k in range(chunk_size):
                    sums[k] = 0.0
                for first_position in range(start, stop, COLUMN_UNROLL):
                    for n in range(COLUMN_UNROLL):
                        row = rows[min(first_position + n, stop - 1)]
                        values[n] = X.data[row * X.width + min(column, X.width - 1)]
                    for n in range(COLUMN_UNROLL):
                        x = values[n] if column < X.width else 1.0
                        position = first_position + n
                        for k in range(chunk_size):
                            if position < stop:
                                factor = read_strided(factors, min(first_output + k, output_count - 1), position)
                                sums[k] += transform_entry(X, column, x, k) * factor
                for k in range(chunk_size):
                    if first_output + k < output_count:
                        add_atomically(totals, (first_output + k) * (X.width + 1) + column, sums[k])

    return accumulate_sparse if layout.is_sparse else accumulate_dense


@cache_factory
def make_target_function(loss_type: type[Loss], output_count: int) -> Any:
    """Return the function that gives an output's target from a stored label."""
    is_classifier = loss_type.link in ("logit", "margin")

    def get_target(label: float, output: int) -> float:
        return (1.0 if label == (output if output_count > 1 else 1) else -1.0) if is_classifier else label

    return get_target


@cache_factory
def make_loss_function(loss_type: type[Loss], output_count: int) -> Any:
    """Return the function that stores the loss's values and derivatives, and returns a thread's weighted sum.

    Only the first derivatives are weighted. The multinomial loss stores its value in the first output, and
    probabilities as the second derivatives.
    """
    is_multinomial = loss_type.is_multinomial
    compute_value = loss_type.value
    compute_derivative = loss_type.slope
    compute_second_derivative = get_curvature_function(loss_type)
    get_target = make_target_function(loss_type, output_count)

    def evaluate_loss(loss: Any, labels: LabelArgs, first_label: int, row_count: int, scores: Any, out: Any) -> float:
        values, derivatives, second_derivatives = out
        total = 0.0
        for position in range(cuda.grid(1), row_count, cuda.gridsize(1)):
            label = read_strided(labels.target, 0, first_label + position)
            weight = read_strided(labels.weight, 0, first_label + position)
            offset = read_strided(labels.offset, 0, first_label + position)
            if is_multinomial:  # an offset common to all classes has no effect
                shape = output_count, row_count
                values[position] = compute_softmax_loss(
                    cuda.carray(scores, shape)[:, position],
                    int(label),
                    cuda.carray(derivatives, shape)[:, position],
                    cuda.carray(second_derivatives, shape)[:, position],
                )
                total += weight * values[position]
                for k in range(output_count if weight != 1 else 0):
                    derivatives[k * row_count + position] *= weight
                continue
            for k in range(output_count):
                index = k * row_count + position
                score = scores[index] + offset
                target = get_target(label, k)
                value = compute_value(loss, score, target)
                derivative = compute_derivative(loss, score, target)
                second_derivatives[index] = compute_second_derivative(loss, score, target)
                derivatives[index] = weight * derivative
                values[index] = value
                total += weight * value
        return total

    return evaluate_loss
