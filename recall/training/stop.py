"""SIGTERM and Ctrl-C as a flag that work looks at when it is safe to stop."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from recall.errors import Interrupted

SIGNALS = (signal.SIGINT, signal.SIGTERM)


class StopRequest:
    def __init__(self) -> None:
        self.signal = 0

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self.signal:  # asked twice; every write is atomic, so leaving now loses no file
            os._exit(128 + number)
        self.signal = number

    def install(self) -> None:
        for number in SIGNALS:
            signal.signal(number, self._handle)

    @contextmanager
    def installed(self) -> Iterator["StopRequest"]:
        previous = {number: signal.getsignal(number) for number in SIGNALS}
        self.install()
        try:
            yield self
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)


def stop_if(number: int) -> None:
    if number:
        raise Interrupted(number, f"stopped by {signal.Signals(number).name}")
