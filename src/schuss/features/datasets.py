"""The entry points of the package, which choose between the array and table encoders.

Importing this module loads only NumPy. Arrow and the readers are imported when the first table is opened.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, Literal, TypedDict

from schuss.data.blocks import BlockSource, MemorySource
from schuss.errors import ModelFileError, OptionError, format_option
from schuss.features.array_encoder import ArrayEncoder, fit_array_encoder
from schuss.features.encoder import BatchObserver, EncodedBatch, Encoder
from schuss.features.format_1 import is_format_1, migrate_encoder_record
from schuss.features.matrices import InputData, is_table
from schuss.features.targets import Task, VectorArgument, get_target_name
from schuss.options import ROW_OPTIONS, Settings
from schuss.schema import parse_record

Dataset = tuple[Encoder, BlockSource]
DatasetContext = AbstractContextManager[Dataset]

COLUMN_OPTIONS = ("features", "ignore", "categorical", "text", "numeric", "dates", "missing")


def needs_columns(settings: Settings) -> bool:
    """Return whether an option or the model family refers to columns, so that even an array is read as a table."""
    has_pairs = not isinstance(settings.interactions, str | None) or settings.interactions not in ("auto", None)
    has_column_options = any(getattr(settings, name) is not None for name in COLUMN_OPTIONS)
    return has_pairs or has_column_options or settings.model == "additive"


def open_training_data(data: InputData, target: VectorArgument, settings: Settings, task: Task) -> DatasetContext:
    """Fit an encoder to ``data``, and serve the encoded rows until the context exits."""
    if is_table(data) or needs_columns(settings):
        from schuss.features.encoder_fitting import fit_table_encoder
        from schuss.features.numeric_frames import fit_numeric_frame

        if not needs_columns(settings) and (dataset := fit_numeric_frame(data, target, settings, task)):
            return nullcontext(dataset)
        return _open_with_stack(partial(fit_table_encoder, data, target, settings, task))
    encoder, block = fit_array_encoder(data, target, settings, task, get_target_name(target))
    return nullcontext((encoder, MemorySource(block)))


def open_update_data(
    encoder: Encoder,
    data: InputData,
    target: VectorArgument,
    settings: Settings,
    *,
    extend_vocabulary: bool,
    observer: BatchObserver | None = None,
) -> DatasetContext:
    """Serve labeled rows under a fitted encoder. With ``extend_vocabulary``, new levels get additional features."""
    if is_table(data) or not isinstance(encoder, ArrayEncoder):
        from schuss.features.encoder_fitting import encode_update_table
        from schuss.features.numeric_frames import encode_update_frame

        if dataset := encode_update_frame(encoder, data, target, settings):
            return nullcontext(dataset)
        return _open_with_stack(
            partial(encode_update_table, encoder, data, target, settings, extend_vocabulary, observer=observer)
        )
    batch = encoder.encode_array(data, True, target, settings.weight, settings.offset, settings.exposure)
    return nullcontext((encoder, MemorySource(batch.block)))


@contextmanager
def _open_with_stack(build_dataset: Callable[[ExitStack], Dataset]) -> Iterator[Dataset]:
    """Yield the result of ``build_dataset``, and then close the temporary files that it put on its stack."""
    with ExitStack() as stack:
        yield build_dataset(stack)


def encode_rows(
    encoder: Encoder,
    data: InputData,
    *,
    labeled: bool = False,
    keep: Sequence[str] = (),
    target: VectorArgument = None,
    **options: Any,
) -> Iterator[EncodedBatch]:
    """Encode new rows for scoring, in order. Unless they are ``labeled``, no row is dropped.

    ``keep`` names the columns to pass through as text. ``options`` are ``weight``, ``offset`` and ``exposure``, as
    column names or values, and the options for reading files.
    """
    if isinstance(data, dict | list) and not (labeled or keep or isinstance(encoder, ArrayEncoder)):
        from schuss.features.single_row import encode_single_row

        if batch := encode_single_row(encoder, data, options):
            yield batch
            return
    if is_table(data) or not isinstance(encoder, ArrayEncoder):
        from schuss.features.new_rows import encode_table

        yield from encode_table(encoder, data, target, Settings.parse(options), labeled, keep)
    elif keep:
        raise OptionError(f"{format_option('keep')} needs a table with named columns, not an array.")
    else:
        yield encoder.encode_array(data, labeled, target, *map(options.get, ROW_OPTIONS))


class _EncoderTag(TypedDict):
    type: Literal["array", "table"]


def encoder_from_dict(record: object, path: str = "encoder") -> Encoder:
    """Return the encoder whose `Encoder.to_dict` wrote ``record``, in any file format, or raise `ModelFileError`."""
    try:
        if is_format_1(record):
            record = migrate_encoder_record(record)
        if parse_record(record, _EncoderTag, path)["type"] == "array":
            return ArrayEncoder.from_dict(record, path)
        from schuss.features.table_encoder import TableEncoder

        return TableEncoder.from_dict(record, path)
    except ModelFileError:
        raise
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:  # from the migration, NumPy or an option
        raise ModelFileError(f"Invalid model file: cannot read `{path}` ({error!r}).") from None
