"""The names of a table's features in summaries and plots."""

from collections.abc import Sequence
from typing import overload

from schuss.features.terms.base import AnyTerm
from schuss.features.terms.hashed import HashedTerm
from schuss.features.terms.one_hot import OneHotTerm


class DisplayNames(Sequence[str]):
    """The names of the features of ``terms``. Those of long runs of buckets or levels are formatted on demand."""

    def __init__(self, terms: Sequence[AnyTerm]) -> None:
        self._indices = range(sum(len(term.feature_indices) for term in terms))
        self._lazy_terms: list[HashedTerm | OneHotTerm] = []
        self._names: dict[int, str] = {}
        for term in terms:
            if isinstance(term, HashedTerm | OneHotTerm) and isinstance(term.feature_indices, range):
                self._lazy_terms.append(term)
            else:
                self._names.update(zip(term.feature_indices, term.get_feature_names(), strict=True))
            self._names.update(term.get_display_names())

    def list_user_text(self) -> list[str]:
        """Return strings that contain all the text from the data that occurs in a name."""
        levels = ["\n".join(term.levels) for term in self._lazy_terms if isinstance(term, OneHotTerm)]
        return [*self._names.values(), *(term.label for term in self._lazy_terms), *levels]

    def __len__(self) -> int:
        return len(self._indices)

    @overload
    def __getitem__(self, index: int) -> str: ...

    @overload
    def __getitem__(self, index: slice) -> list[str]: ...

    def __getitem__(self, index: int | slice) -> str | list[str]:
        if isinstance(index, slice):
            return [self[each] for each in self._indices[index]]
        index = self._indices[index]
        if index in self._names:
            return self._names[index]
        term = next(term for term in self._lazy_terms if index in term.feature_indices)
        return term.get_feature_name(term.feature_indices.index(index))
