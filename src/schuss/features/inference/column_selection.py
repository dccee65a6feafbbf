"""Resolving the options that name columns against a table."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import pyarrow as pa

from schuss.errors import OptionError, format_option
from schuss.features.column_schema import ColumnKind, ColumnSchema
from schuss.features.inference.evidence import ColumnEvidence
from schuss.features.inference.levels import get_na_levels
from schuss.features.inference.names import UNNAMED
from schuss.features.inference.profile import ColumnProfile
from schuss.features.response_columns import ResponseColumns, is_column_name
from schuss.features.targets import ROW_OPTIONS, Outcome, VectorArgument, get_target_name
from schuss.io.file_options import list_names
from schuss.io.formats.libsvm import LABEL_COLUMN, LibsvmFile
from schuss.io.table import Table
from schuss.options import Settings

KIND_BY_OPTION: Mapping[str, ColumnKind] = {
    "categorical": "category",
    "text": "text",
    "numeric": "number",
    "dates": "date",
}
MAX_SUGGESTED_TARGET_COUNT = 20


@dataclass(frozen=True, eq=False, repr=False)
class ColumnSelection:
    """The columns that training uses, under the table's own names for them.

    Attributes
    ----------
    target_column
        The name of the target's column, which is ``(target)`` if it was given as an array.
    candidates
        The columns that may become features. They ``are_listed`` if the option ``features`` named them.
    declared_kinds
        The kinds that the options or the table's own types state.
    target_type
        The Arrow type of the target, if the table has types.
    unnamed_first
        The first column, if it has no name.
    duration_columns
        The columns of a duration type.
    """

    response: ResponseColumns
    outcome: Outcome
    target_column: str
    candidates: list[str]
    are_listed: bool
    declared_kinds: Mapping[str, ColumnKind]
    target_type: pa.DataType | None
    unnamed_first: str | None
    duration_columns: Collection[str]

    @property
    def profiled_names(self) -> list[str]:
        """The columns whose types are inferred, the target first."""
        return [self.target_column, *self.candidates]

    @property
    def column_names(self) -> list[str]:
        """All the columns to read."""
        return list(dict.fromkeys([*self.profiled_names, *(schema.name for schema in self.response.schemas)]))

    @property
    def is_target_string(self) -> bool:
        """Whether the table gives the target a string type."""
        return "string" in str(self.target_type)

    @property
    def text_columns(self) -> set[str]:
        """The columns that are known in advance to need their strings."""
        names = {name for name, kind in self.declared_kinds.items() if kind != "number"}
        if self.response.groups is not None:
            names.add(self.response.groups.name)
        return names | {self.target_column} if self.is_target_string else names

    def build_evidence(self, name: str, profile: ColumnProfile) -> ColumnEvidence:
        """Combine the ``profile`` of the column ``name`` with what the options and the table state about it."""
        is_target = name == self.target_column
        return ColumnEvidence(
            name,
            profile,
            self.declared_kinds.get(name),
            is_required=self.are_listed or is_target,
            is_target=is_target,
            is_unnamed_first=name == self.unnamed_first,
            is_duration=name in self.duration_columns,
        )


def list_mentioned_columns(target: VectorArgument, settings: Settings) -> list[str]:
    """Return every column name in ``target`` and the options."""
    names = [str(target)] if is_column_name(target) else []
    names += [value for role in (*ROW_OPTIONS, "groups") if isinstance(value := getattr(settings, role), str)]
    for option in ("features", "ignore", *KIND_BY_OPTION):
        names += list_names(getattr(settings, option))
    return names


def get_target_source_name(target: VectorArgument) -> str | None:
    """Return the name of the column that ``target`` names or was taken from, which as a feature would leak it."""
    if isinstance(target, str):
        return target
    return get_target_name(target) if hasattr(target, "name") else None


def select_columns(
    table: Table, target: VectorArgument, settings: Settings
) -> tuple[ColumnSelection, dict[str, pa.Array]]:
    """Return the selection from ``table``, and the response columns that were given as arrays, by name."""
    target = _resolve_target(table, target)
    arguments = {}
    for role in ROW_OPTIONS:
        value = getattr(settings, role)
        arguments[role] = _resolve_names(table, value)[0] if isinstance(value, str) else value
    target_schema = ColumnSchema("", "category", na_levels=get_na_levels(settings))
    groups = _resolve_names(table, settings.groups)[0] if is_column_name(settings.groups) else settings.groups
    response, arrays = ResponseColumns.from_arguments(target_schema, target=target, groups=groups, **arguments)
    origins = (value if value is None or isinstance(value, str) else True for value in arguments.values())
    outcome = Outcome(get_target_source_name(target) or get_target_name(target), None, *origins)
    candidates = _select_candidates(table, target, response, settings)

    target_column = response.schemas[0].name
    target_type = arrays[target_column].type if target_column in arrays else table.types.get(target_column)
    types = {**table.types, target_column: target_type}
    typed_kinds = dict.fromkeys(_find_declared_categories(table, types, settings), KIND_BY_OPTION["categorical"])
    selection = ColumnSelection(
        response=response,
        outcome=outcome,
        target_column=target_column,
        candidates=candidates,
        are_listed=settings.features is not None,
        declared_kinds=typed_kinds | _get_option_kinds(table, settings),
        target_type=target_type,
        unnamed_first=_find_unnamed_first(table) if len(candidates) > 1 else None,
        duration_columns=[name for name, arrow_type in types.items() if isinstance(arrow_type, pa.DurationType)],
    )
    return selection, arrays


def _resolve_names(table: Table, option: object) -> list[str]:
    """Return the table's own names for the columns in ``option``, which is None, a name or several names."""
    return [table.columns[index] for index in table.find_columns(list_names(option))]


def _resolve_target(table: Table, target: VectorArgument) -> VectorArgument:
    """Return the table's own name for ``target``, or ``target`` unchanged if it is an array."""
    if target is None and not isinstance(table, LibsvmFile):
        raise OptionError(
            f"Say which column to predict, with {format_option('target')}. "
            f"The first are {', '.join(table.columns[:MAX_SUGGESTED_TARGET_COUNT])}."
        )
    if target is None or isinstance(target, str):
        target = target or LABEL_COLUMN
    return _resolve_names(table, target)[0] if is_column_name(target) else target


def _select_candidates(
    table: Table, target: VectorArgument, response: ResponseColumns, settings: Settings
) -> list[str]:
    """Return the columns of the option ``features``, or else all but the response, without those of ``ignore``."""
    if settings.features is None:
        excluded = {get_target_source_name(target), *(schema.name for schema in response.schemas)}
        excluded.add(get_target_source_name(settings.groups))
        candidates = [name for name in table.columns if name not in excluded]
    else:
        candidates = _resolve_names(table, settings.features)
        if isinstance(target, str) and target in candidates:
            raise OptionError(f"The target {target!r} cannot also be one of the features.")
    # An exact name needs no lookup, which would reject a name that several columns share.
    ignore = list_names(settings.ignore)
    ignored = set(ignore).intersection(table.columns)
    ignored.update(_resolve_names(table, [name for name in ignore if name not in ignored]))
    return list(dict.fromkeys(name for name in candidates if name not in ignored))


def _get_option_kinds(table: Table, settings: Settings) -> dict[str, ColumnKind]:
    """Return the kind of each column that an option of `KIND_BY_OPTION` names."""
    option_by_name: dict[str, str] = {}
    for option in KIND_BY_OPTION:
        for name in _resolve_names(table, getattr(settings, option)):
            if (first_option := option_by_name.setdefault(name, option)) != option:
                raise OptionError(
                    f"The column {name!r} is under both {format_option(first_option)} and {format_option(option)}."
                )
    return {name: KIND_BY_OPTION[option] for name, option in option_by_name.items()}


def _find_declared_categories(table: Table, types: Mapping[str, pa.DataType], settings: Settings) -> list[str]:
    """Return the columns whose type is categorical. Under format 1's defaults, those of strings are inferred."""
    names = [name for name, arrow_type in types.items() if isinstance(arrow_type, pa.DictionaryType)]
    if settings.defaults_version < 2:
        return [name for name in names if "string" not in str(types[name])]
    return [*names, *table.declared_categories]


def _find_unnamed_first(table: Table) -> str | None:
    """Return the first column if it has no name, or if the columns are numbered."""
    first, *second = table.columns[:2]
    is_numbered = first.isdigit() and second == [str(int(first) + 1)]
    return first if UNNAMED.fullmatch(first) and (is_numbered or not first.isdigit()) else None
