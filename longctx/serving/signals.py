"""Stopping between two steps of the model, where an exception would leave a cache half advanced."""

import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager


@contextmanager
def handling(signals: Sequence[signal.Signals], handler: Callable[[], object]) -> Iterator[None]:
    """Call `handler` for the first of these signals. A second one acts as it did before."""

    def restore() -> None:
        for each, earlier in before.items():
            signal.signal(each, earlier)

    def handle(*_: object) -> None:
        restore()
        handler()

    before = {each: signal.getsignal(each) for each in signals}
    for each in signals:
        signal.signal(each, handle)
    try:
        yield
    finally:
        restore()
