"""Records SIGINT and SIGTERM, so that the loop can stop between two steps."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def stop_requests() -> Iterator[Callable[[], int]]:
    """Yields a function that returns the number of the signal received, or 0."""
    received = 0

    def remember(number: int, frame: object) -> None:
        nonlocal received
        received = number
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a second Ctrl-C does not wait

    previous = {number: signal.signal(number, remember) for number in STOP_SIGNALS}
    try:
        yield lambda: received
    finally:
        for number, handler in previous.items():
            # A launcher may pass the signal on again while this rank is on its way out.
            signal.signal(number, signal.SIG_IGN if received == number else handler)
