"""The progress bar."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from schuss.solvers.state import EpochRecord

type ProgressReporter = Callable[[EpochRecord], None]


def open_progress_bar(
    progress: bool | None, initial_epoch: int, total_epochs: int | None
) -> AbstractContextManager[ProgressReporter]:
    """Provide a function that shows an epoch on standard error. ``progress=None`` shows it only on a terminal."""
    is_terminal = progress is None and sys.stderr is not None and sys.stderr.isatty()
    if progress or is_terminal:
        return _open_tqdm_bar(initial_epoch, total_epochs, leave=bool(progress))
    return nullcontext(lambda record: None)


@contextmanager
def _open_tqdm_bar(initial_epoch: int, total_epochs: int | None, *, leave: bool) -> Iterator[ProgressReporter]:
    """Provide a function that advances a tqdm bar. With ``leave`` the bar remains visible after the run."""
    from tqdm.auto import tqdm

    with tqdm(desc="training", total=total_epochs, initial=initial_epoch, unit=" epochs", leave=leave) as bar:

        def report_progress(record: EpochRecord) -> None:
            bar.set_postfix_str(f"loss {record.loss:.6g}", refresh=False)
            bar.update(record.epoch - bar.n)

        yield report_progress
