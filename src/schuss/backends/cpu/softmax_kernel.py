"""`compute_softmax_loss` for a tile of rows, ordered so that each step vectorizes across the rows."""

import math

import numpy as np

from schuss.data.blocks import Array
from schuss.formulas.elementary import exp
from schuss.formulas.loss_base import approximate_log1p

MIN_TILE_ROWS = 4
"""On fewer rows, the formula for one row is faster."""


def apply_softmax_to_tile(
    row_count: int, class_count: int, score: Array, label: Array, value: Array, derivative: Array, probability: Array
) -> None:
    """Store what `compute_softmax_loss` does, in flattened arrays. A row's loss is its first entry of ``value``."""
    width = np.uintp(class_count)
    rows = range(np.uintp(row_count))
    # Until the last loop, a row's first two derivatives hold its top class and the sum over the other classes.
    top_index, sum_index = np.uintp(0), np.uintp(1)
    for row in rows:
        start = row * width
        max_score = score[start]
        top = 0.0
        for k in range(width):
            top = float(k) if score[start + k] > max_score else top
            max_score = score[start + k] if score[start + k] > max_score else max_score
        for k in range(width):
            probability[start + k] = score[start + k] - max_score
        value[start] = max_score - score[start + np.uintp(label[row])]
        derivative[start + top_index] = top
        probability[start + np.uintp(top)] = -math.inf
    for index in range(np.uintp(row_count * class_count)):
        probability[index] = exp(probability[index])
    for row in rows:
        other_sum = 0.0
        for k in range(width):
            other_sum += probability[row * width + k]
        derivative[row * width + sum_index] = other_sum
    for row in rows:
        value[row * width] += approximate_log1p(derivative[row * width + sum_index])
    for row in rows:
        start = row * width
        top_class = start + np.uintp(derivative[start + top_index])
        true_class = start + np.uintp(label[row])
        other_sum = derivative[start + sum_index]
        top_probability = 1 / (1 + other_sum)
        for k in range(width):
            probability[start + k] *= top_probability
            derivative[start + k] = probability[start + k]
        probability[top_class] = derivative[top_class] = top_probability
        derivative[true_class] = -other_sum * top_probability if true_class == top_class else derivative[true_class] - 1
