"""SIGTERM and Ctrl-C in a node's command."""

import signal
import threading
from typing import Any, Self


class StopSignals:
    """A signal raises `KeyboardInterrupt`, unless it is `deferred`. A second Ctrl-C is never deferred."""

    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        self.deferred = False
        """Set while there is work to save. Whoever sets it must poll this object."""
        self._previous: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._note) for number in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def __call__(self) -> bool:
        return self.received is not None

    def _note(self, number: int, _: object) -> None:
        # Schedulers repeat SIGTERM, which must not break off what the first one began.
        if self.received and number == signal.SIGTERM:
            return
        earlier, self.received = self.received, signal.Signals(number)
        if not self.deferred or earlier == signal.SIGINT:
            raise KeyboardInterrupt
