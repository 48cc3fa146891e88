"""Starting processes that outlive a SIGTERM to the whole job."""

import contextlib
import signal
from collections.abc import Iterator


@contextlib.contextmanager
def blocked_sigterm() -> Iterator[None]:
    """A process that this thread starts in here does not get SIGTERM until it lifts the block, whatever its handler."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
