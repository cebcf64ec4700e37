"""What an accelerator's events mean: which calls block, which kernels communicate, and how busy it was."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from functools import lru_cache
from operator import attrgetter

from trainer_plugins.attribution.events import DeviceWork, Stretch

# A copy without "Async" in its name returns when the data has arrived. `cudaStreamWaitEvent` and its kin make one
# stream wait for another and return at once, so they are not here.
_BLOCKING = re.compile(
    r"synchronize|^(cuda|cu|hip|musa|aclrt)memcpy(?!.*async)|^(cuda|hip)free(host)?$"
    r"|^(ur|pi)(eventswait|eventwait|queuefinish)$|^cl(finish|waitforevents)$",
    re.IGNORECASE,
)
_COLLECTIVE = re.compile(r"[nrxhem]ccl|oneccl|cncl|^hcom_|(nv|roc)shmem", re.IGNORECASE)


@lru_cache(maxsize=1024)
def is_sync(launch_name: str) -> bool:
    """Whether the host blocks on the device during this call of the accelerator's runtime."""
    return _BLOCKING.search(launch_name) is not None


@lru_cache(maxsize=8192)
def is_collective(kernel_name: str) -> bool:
    """Whether a kernel belongs to a library that moves data between ranks."""
    return _COLLECTIVE.search(kernel_name) is not None


def blocking_copies(work: Iterable[DeviceWork]) -> set[int]:
    """The correlations of copies to pageable memory, as by `.cpu()`. Their launch blocks although it is "Async"."""
    return {item.correlation for item in work if item.correlation is not None and item.name.endswith("-> Pageable)")}


def is_transfer(work_name: str) -> bool:
    """Whether device work is a copy or a memset, rather than a kernel."""
    return work_name.startswith(("Memcpy", "Memset"))


@lru_cache(maxsize=8192)
def short_name(work_name: str) -> str:
    """A kernel's name without its return type, template arguments and parameters, which can run to pages."""
    if is_transfer(work_name):
        return work_name
    name = work_name.removeprefix("void ").replace("(anonymous namespace)::", "")
    return re.split(r"[<(]", name, maxsplit=1)[0].strip() or work_name


class _Clock:
    """Adds up time at a rate that changes at given instants, which must come in order."""

    def __init__(self, rate: int) -> None:
        self._times, self._rates, self._totals = [0], [rate], [0]

    def change(self, time: int, rate: int) -> None:
        if len(self._times) == 1:
            self._times[0] = time
        self._totals.append(self._at(time))
        self._times.append(time)
        self._rates.append(rate)

    def _at(self, time: int) -> int:
        index = max(bisect_right(self._times, time) - 1, 0)
        return self._totals[index] + (time - self._times[index]) * self._rates[index]

    def between(self, start: int, end: int) -> int:
        return self._at(end) - self._at(start) if start < end else 0


def device_time(work: Sequence[DeviceWork], stretches: Sequence[Stretch]) -> tuple[int, int, int]:
    """Nanoseconds in which the device was busy, idle, and only communicating.

    The device runs behind the host, so work counts wherever it falls, and so do the gaps in what is queued before the
    first stretch or after the last. A gap between two stretches is no part of a step, and is not idle time.
    """
    return ordered_device_time(sorted(work, key=attrgetter("start")), stretches)


def ordered_device_time(work: Iterable[DeviceWork], stretches: Sequence[Stretch]) -> tuple[int, int, int]:
    """`device_time` in one pass over work that comes by its start."""
    ordered = sorted(stretches, key=attrgetter("start")) or [Stretch(0, 0, 0)]
    always, in_steps = _Clock(ordered[0].weight), _Clock(ordered[0].weight)
    for stretch in ordered:
        always.change(stretch.start, stretch.weight)
        in_steps.change(stretch.start, stretch.weight)
        if stretch is not ordered[-1]:
            in_steps.change(stretch.end, 0)
    busy = idle = computing = 0
    busy_until: int | None = None
    computing_until = 0
    for item in work:
        if busy_until is None:
            busy_until = computing_until = min(item.start, ordered[0].start)
        idle += in_steps.between(busy_until, item.start)
        busy += always.between(max(busy_until, item.start), item.end)
        busy_until = max(busy_until, item.end)
        if not is_collective(item.name):
            computing += always.between(max(computing_until, item.start), item.end)
            computing_until = max(computing_until, item.end)
    idle += in_steps.between(ordered[0].start if busy_until is None else busy_until, ordered[-1].end)
    return busy, idle, busy - computing
