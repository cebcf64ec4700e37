"""Wakes a thread at a time that another thread keeps putting off."""

import ctypes
import os
import sys
import time
from contextlib import suppress
from functools import lru_cache
from queue import Empty, SimpleQueue
from typing import Any

from trainer_plugins import signals


class Alarm:
    """`wait` and then `close` are for the thread that sleeps, and `set` is for any."""

    def __init__(self) -> None:
        self._due_ns = self._wakes_ns = 0
        self._sooner: SimpleQueue[None] = SimpleQueue()

    def set(self, after_ns: int) -> None:
        """In place of any earlier time."""
        self._due_ns = due = time.monotonic_ns() + after_ns
        if due < self._wakes_ns:
            self._sooner.put(None)

    def wait(self) -> None:
        while True:
            self._wakes_ns = sys.maxsize  # Until it is known, any new time may be sooner.
            self._wakes_ns = due = self._due_ns
            if (left := due - time.monotonic_ns()) <= 0:
                return
            with suppress(Empty):
                self._sooner.get(timeout=left / 1e9)

    def close(self) -> None:
        pass


class KernelAlarm(Alarm):
    """On Linux the thread sleeps on while the time is put off. Each waking would take the GIL from training."""

    def __init__(self) -> None:
        library = ctypes.PyDLL(None)  # Its calls keep the GIL.
        self._set = library.timerfd_settime
        if (file := library.timerfd_create(time.CLOCK_MONOTONIC, os.O_CLOEXEC)) < 0:
            raise OSError("The kernel gave no timer.")
        self._file: int = file

    def set(self, after_ns: int) -> None:
        self._set(self._file, 0, _once(after_ns), None)

    def wait(self) -> None:
        os.read(self._file, 8)

    def close(self) -> None:
        file, self._file = self._file, -1
        os.close(file)


@lru_cache(maxsize=16)
def _once(after_ns: int) -> Any:
    """An `itimerspec`. A time of 0 would never come."""
    return (ctypes.c_long * 4)(0, 0, *divmod(max(1, after_ns), 10**9))


def new_alarm() -> Alarm:
    try:
        return KernelAlarm() if sys.platform == "linux" else Alarm()
    except OSError as error:  # No file descriptor is left, or a sandbox forbids timers.
        signals.pass_on(error)
        return Alarm()
