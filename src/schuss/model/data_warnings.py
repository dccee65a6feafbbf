"""The `DataWarning` for each way in which new rows can differ from the training rows."""

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from schuss.data.blocks import Array
from schuss.errors import DataWarning, format_option
from schuss.features.encoder import EncodedBatch, Encoder

type ScoredBatch = tuple[EncodedBatch, Array]
"""A batch of rows, and its scores of shape (rows, outputs)."""

type AnomalyCounts = list[tuple[Mapping[str, int], ...]]
"""For each batch with an anomaly, the counts by column that correspond to `ANOMALY_MESSAGES`."""

ANOMALY_MESSAGES = (
    "Unseen levels were given the mean coefficient",
    "Missing values were imputed with the training mean",
    "Values are far outside the training range, so their predictions are unreliable",
)
ADDITIVE_MESSAGES = (
    ANOMALY_MESSAGES[0],
    "Missing values were given their own effect if training had any, and otherwise that of the median",
    ANOMALY_MESSAGES[2],
)


def record_anomalies(batches: Iterable[ScoredBatch], anomaly_counts: AnomalyCounts) -> Iterator[ScoredBatch]:
    """Yield ``batches`` unchanged, and append their counts to ``anomaly_counts``."""
    for batch, scores in batches:
        counts = (batch.unseen_counts, batch.missing_counts, batch.out_of_range_counts)
        if any(counts):
            anomaly_counts.append(counts)
        yield batch, scores


def warn_anomalies(encoder: Encoder, anomaly_counts: AnomalyCounts, stacklevel: int) -> None:
    """Warn once for each kind of anomaly, with its total in each column."""
    messages = ADDITIVE_MESSAGES if getattr(encoder, "is_additive", False) else ANOMALY_MESSAGES
    for message, batch_counts in zip(messages, zip(*anomaly_counts, strict=True), strict=False):
        if totals := sum(map(Counter, batch_counts), Counter[str]()):
            columns = ", ".join(f"{count:,} in {name!r}" for name, count in totals.items())
            warnings.warn(f"{message}: {columns}.", DataWarning, stacklevel=stacklevel)


def warn_absent_weight(encoder: Encoder, subject: str, stacklevel: int) -> None:
    """Warn that new rows have no weights, if the training rows had them. ``subject`` is as in "the update is"."""
    if weight := encoder.outcome.weight:
        origin = f"the weight column {weight!r}" if isinstance(weight, str) else "an array of weights"
        warnings.warn(
            f"The model was trained with {origin}, which these rows lack, so {subject} unweighted. "
            f"Give their weights with {format_option('weight')}, or {format_option('weight', 1.0)} for equal weights.",
            DataWarning,
            stacklevel=stacklevel,
        )
