"""The sample of training rows that a model keeps in memory for its plots and its report."""

import dataclasses

import numpy as np

from schuss.data.blocks import Block, BlockSource
from schuss.data.device import get_device
from schuss.formulas.shuffling import hash_row_indices
from schuss.training.result import FitResult

# The sample is too small to slow training.
MAX_TRAINING_ROWS = 1000
MAX_TRAINING_VALUES = 2**18


def sample_training_rows(source: BlockSource, fit: FitResult) -> Block | None:
    """Return a copy of a sample of the first block, or None if it is on a GPU. Each block is itself a random sample."""
    block = source.load_block(0)
    if get_device(block.X) or not isinstance(block.target, np.ndarray):
        return None
    sample_size = max(1, min(MAX_TRAINING_ROWS, MAX_TRAINING_VALUES * block.row_count // max(block.entry_count, 1)))
    row_indices = np.arange(min(sample_size, block.row_count))
    if sample_size < block.row_count:
        # Stratified sampling. A hashed offset within each stratum avoids aliasing with periodic data.
        stratum_size = block.row_count / sample_size
        row_indices = ((row_indices + hash_row_indices(row_indices, 0)) * stratum_size).astype(np.intp)
    sample = block.take_rows(row_indices)
    if fit.additive is None:
        return sample
    from schuss.backends.cpu.coded.expansion import expand_features

    return dataclasses.replace(sample, X=expand_features(fit.additive.basis, sample.X))


def describe_rows(shown_count: int, total_count: int, label: str) -> str:
    """Return text such as "1,000 of 5,000 training rows"."""
    rows = f"{total_count:,} {label} row{'s' * (total_count != 1)}"
    return rows if shown_count == total_count else f"{shown_count:,} of {rows}"


def describe_training_sample(sample: Block, fit: FitResult) -> str:
    """Return what the result of `sample_training_rows` is a sample of."""
    if fit.objective_spec.target_transform.holdouts:
        return describe_rows(sample.row_count, sample.row_count, "training and validation")
    return describe_rows(sample.row_count, max(fit.row_count, sample.row_count), "training")
