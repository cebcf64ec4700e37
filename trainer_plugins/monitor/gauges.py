"""Figures that are read at every step. None of them waits for a device, or runs Python between two readings."""

import gc
import os
import re
import sys
from collections import deque
from contextlib import suppress
from functools import partial
from time import perf_counter_ns
from typing import Any

from trainer_plugins import signals
from trainer_plugins.report.record import NOT_KNOWN, Compile

if sys.platform != "win32":
    import resource

_LONGEST_REASON = 300
_MAPPED = re.compile(rb"RssFile:\s+(\d+)")


class CollectorTime:
    """The time that the garbage collector takes.

    Its callback is built of C functions, since the exception of a signal handler would be lost in one made of Python.
    """

    def __init__(self) -> None:
        self._starts: deque[int] = deque(maxlen=100_000)
        self.stops: deque[int] = deque(maxlen=100_000)
        stamps = {
            phase: property(partial(next, map(times.append, iter(perf_counter_ns, None))))
            for phase, times in (("start", self._starts), ("stop", self.stops))
        }
        self._callback = partial(getattr, type("Stamps", (), stamps)())
        gc.callbacks.append(self._callback)

    def take(self) -> int:
        """Nanoseconds since the last call."""
        total = 0
        while self.stops:
            stop = self.stops.popleft()
            if self._starts and self._starts[0] <= stop:
                total += stop - self._starts.popleft()
        return total

    def close(self) -> None:
        with suppress(ValueError):
            gc.callbacks.remove(self._callback)


def compile_ns() -> int:
    """All the time that `torch.compile` has taken in this process."""
    if (dynamo := sys.modules.get("torch._dynamo.utils")) is None:
        return 0
    spent = getattr(dynamo, "cumulative_time_spent_ns", None)
    return int(spent.get("entire_frame_compile", 0) + spent.get("entire_backward_compile", 0)) if spent else 0


class Compiles:
    """What `torch.compile` has compiled, from the short list that Dynamo keeps of its newest work."""

    def __init__(self) -> None:
        self._seen = self._listed()

    @staticmethod
    def _listed() -> list[Any]:
        return list(getattr(sys.modules.get("torch._dynamo.utils"), "get_compilation_metrics", list)())

    def take(self, step: int) -> list[Compile]:
        """Those since the last call. A backward graph, which has no function, belongs to its forward's compile."""
        seen, listed = set(map(id, self._seen)), self._listed()
        self._seen = listed
        return [
            Compile(
                step=step,
                function=each.co_name,
                source=each.co_filename and f"{each.co_filename}:{each.co_firstlineno}",
                reason=(each.recompile_reason or "")[:_LONGEST_REASON] or None,
            )
            for each in listed
            if id(each) not in seen and each.co_name and not each.is_runtime
        ]


class HostMemory:
    """The process's resident bytes, where the system tells them cheaply."""

    def __init__(self) -> None:
        self._file: int | None = None
        self._status: int | None = None
        self._page = self._first_mapped = 0
        # The pages of files and of shared memory at the last reading, and what `mapped` found at some number of them.
        self._shared, self._mapped = b"", (b"", 0)

    def open(self) -> None:
        """In the process that trains: the file goes on telling of the one that opened it."""
        with suppress(OSError):
            self._file, self._page = os.open("/proc/self/statm", os.O_RDONLY), os.sysconf("SC_PAGE_SIZE")
            self._status = os.open("/proc/self/status", os.O_RDONLY)
            self._first_mapped = self._of_files()

    def read(self) -> int:
        if self._file is None:
            return NOT_KNOWN
        _, resident, self._shared, _ = os.pread(self._file, 128, 0).split(None, 3)
        return int(resident) * self._page

    def mapped(self) -> int:
        """What they have gained since `open` in pages of files, such as a dataset that is mapped into memory."""
        if self._shared != self._mapped[0]:  # The kernel takes several times as long to write this file.
            self._mapped = self._shared, self._of_files() - self._first_mapped
        return self._mapped[1]

    def _of_files(self) -> int:
        found = self._status is not None and _MAPPED.search(os.pread(self._status, 8192, 0))
        return int(found[1]) * 1024 if found else self._first_mapped

    def peak(self) -> int | None:
        return None if self._file is None else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    def close(self) -> None:
        files, self._file, self._status = (self._file, self._status), None, None
        for file in files:
            if file is not None:
                os.close(file)


class CoreWait:
    """How long the calling thread has been ready to run while others had the cores, where the system tells it."""

    def __init__(self) -> None:
        self._file: int | None = None
        self._last_ns: int | None = None

    def take_us(self) -> int:
        """Since the last call."""
        last = self._last_ns
        try:
            if last is None:
                self._last_ns, self._file = 0, os.open("/proc/thread-self/schedstat", os.O_RDONLY)
            if self._file is not None:
                self._last_ns = now = int(os.pread(self._file, 128, 0).split()[1])
                return NOT_KNOWN if last is None else (now - last) // 1000
        except OSError as error:  # There is no such file, or its thread has ended.
            signals.pass_on(error)
            self._last_ns = 0
            self.close()
        return NOT_KNOWN

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            os.close(file)
