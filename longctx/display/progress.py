"""Progress bars. They draw on stderr, and only if that is a terminal."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from longctx.display.console import is_rank_zero, stderr


def new_progress(status: str) -> Progress:
    """A bar, then `status` (a format string over `task`), then the time left."""
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TextColumn(status, markup=False),
        TimeRemainingColumn(),
        console=stderr,
        transient=True,
        redirect_stdout=False,
        refresh_per_second=2,
        disable=not (stderr.is_terminal and is_rank_zero()),
    )


@contextmanager
def progress_bar(description: str, total: int | None = None, *, unit: str) -> Iterator[Callable[[int], None]]:
    """Yield the function that advances the bar."""
    of_total = "" if total is None else f" of {total:,}"
    with new_progress(f"{{task.completed:,.0f}}{of_total} {unit}") as progress:
        task = progress.add_task(description, total=total)
        yield lambda count: progress.advance(task, count)
