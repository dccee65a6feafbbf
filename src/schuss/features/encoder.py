"""The interface of encoders, which map a user's rows to the design matrix."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from schuss.data.blocks import Array, Block
from schuss.data.device import ForeignArray
from schuss.features.matrices import InputData
from schuss.features.targets import Outcome

if TYPE_CHECKING:
    import pyarrow as pa


class TypedName(str):
    """A name in the option ``keep`` whose column keeps its Arrow type, and is not converted to text."""


class EncodedBatch(NamedTuple):
    """Consecutive encoded rows, with diagnostic counts by term label.

    Attributes
    ----------
    passthrough_columns
        The columns that the option ``keep`` names, as text unless the name is a `TypedName`.
    unseen_counts
        The values that did not occur in training.
    skipped_row_count
        The labeled rows that were dropped for a missing target or a weight of 0.
    missing_counts
        The missing numbers, which were imputed with the training mean.
    out_of_range_counts
        The numbers and dates that are far outside the training range.
    """

    block: Block
    passthrough_columns: Mapping[str, "pa.Array"] = {}
    unseen_counts: Mapping[str, int] = {}
    skipped_row_count: int = 0
    missing_counts: Mapping[str, int] = {}
    out_of_range_counts: Mapping[str, int] = {}


class BatchObserver:
    """Receives the rows of a table as they are encoded for scoring, before an update extends the encoder.

    ``total`` becomes the sum of the results of ``summarize``. It stays None for rows whose encoding cannot change.
    """

    def __init__(self, summarize: Callable[[EncodedBatch], Any]) -> None:
        self.summarize = summarize
        self.total: Any = None


class Encoder(ABC):
    """The encoding fitted to the training data, which `datasets.encode_rows` applies. Immutable and picklable."""

    outcome: Outcome
    feature_count: int
    notes: list[str]  # for the summary: how each column was read, and what was dropped

    @property
    @abstractmethod
    def feature_names(self) -> Sequence[str]:
        """A name for each column of the design matrix."""

    @property
    def display_names(self) -> Sequence[str]:
        """The names of the features in summaries and plots."""
        return self.feature_names

    def list_user_text(self) -> list[str]:
        """Return the strings from the data that occur in `target_name` and `display_names`."""
        return [self.target_name]

    @property
    def target_name(self) -> str:
        return self.outcome.name

    @property
    def classes(self) -> Array | None:
        """The sorted class labels, or None for regression."""
        return self.outcome.classes

    @abstractmethod
    def to_dict(self) -> Mapping[str, Any]:
        """Return the JSON record that `datasets.encoder_from_dict` turns back into this encoder."""

    @abstractmethod
    def get_raw_matrix(self, data: InputData) -> ForeignArray | None:
        """Return rows that need no encoding as an array or SciPy matrix in their own layout, and otherwise None.

        The values are not checked: if a score is not finite, `datasets.encode_rows` imputes the value or reports it.
        """

    def get_scoring_coef(self, coef: Array) -> Array:
        """Return the coefficients for the blocks of `datasets.encode_rows`, given ``coef`` (outputs, features)."""
        return coef
