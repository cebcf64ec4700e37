"""Wakes a thread at a time that another thread keeps putting off."""

import _thread
import ctypes
import os
import sys
import time
from contextlib import suppress
from functools import lru_cache
from queue import Empty, SimpleQueue
from types import BuiltinFunctionType
from typing import Any

_NO_TIMER = -1


class Alarm:
    """`wait` and then `close` are for the thread that sleeps, and `set` is for any.

    Each waking takes the GIL from training. With a timer of the kernel's, the thread sleeps on while it is put off.
    """

    def __init__(self) -> None:
        self._timer, self._due_ns, self._wakes_ns = _NO_TIMER, 0, 0
        self._sooner: SimpleQueue[None] = SimpleQueue()

    def use_kernel_timer(self) -> None:
        """Where there is one. Under gevent a thread is no real one, and its read would block all others."""
        if sys.platform == "linux" and isinstance(_thread.start_new_thread, BuiltinFunctionType):
            library = ctypes.PyDLL(None)  # Its calls keep the GIL.
            self._set_timer = library.timerfd_settime
            self._timer = library.timerfd_create(time.CLOCK_MONOTONIC, os.O_CLOEXEC)

    def set(self, after_ns: int) -> None:
        """In place of any earlier time."""
        if self._timer == _NO_TIMER or self._set_timer(self._timer, 0, _once(after_ns), None):
            self._timer = _NO_TIMER  # If the program has closed it, its number may be another file's by now.
            self._due_ns = due = time.monotonic_ns() + after_ns
            if due < self._wakes_ns:
                self._sooner.put(None)

    def wait(self) -> None:
        if self._timer != _NO_TIMER:
            os.read(self._timer, 8)
            return
        while True:
            self._wakes_ns = sys.maxsize  # Until it is known, any new time may be sooner.
            self._wakes_ns = due = self._due_ns
            if (left := due - time.monotonic_ns()) <= 0:
                return
            with suppress(Empty):
                self._sooner.get(timeout=left / 1e9)

    def close(self) -> None:
        self.set(0)
        timer, self._timer = self._timer, _NO_TIMER
        if timer != _NO_TIMER:
            os.close(timer)


@lru_cache(maxsize=16)
def _once(after_ns: int) -> Any:
    """An `itimerspec`. A time of 0 would never come."""
    return (ctypes.c_long * 4)(0, 0, *divmod(max(1, after_ns), 10**9))
