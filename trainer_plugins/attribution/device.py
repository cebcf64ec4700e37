"""What an accelerator's events mean: which calls block, which kernels communicate, and how busy it was."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from functools import lru_cache

from trainer_plugins.attribution.events import DeviceWork, Stretch

Interval = tuple[int, int]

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


def _union(intervals: Iterable[Interval]) -> list[Interval]:
    merged: list[Interval] = []
    for start, end in sorted(intervals):
        if not merged or start > merged[-1][1]:
            merged.append((start, end))
        elif end > merged[-1][1]:
            merged[-1] = (merged[-1][0], end)
    return merged


def device_time(work: Sequence[DeviceWork], stretches: Sequence[Stretch]) -> tuple[int, int, int]:
    """Nanoseconds in which the device was busy, idle, and only communicating.

    The device runs behind the host, so work counts wherever it falls, and so do the gaps in what is queued before the
    first stretch or after the last. A gap between two stretches is no part of a step, and is not idle time.
    """
    ordered = sorted(stretches, key=lambda stretch: stretch.start)
    starts = [stretch.start for stretch in ordered]

    def length(intervals: Iterable[Interval]) -> int:
        total = 0
        for start, end in intervals:
            index = max(bisect_right(starts, start) - 1, 0)
            while index + 1 < len(starts) and starts[index + 1] < end:
                total += (starts[index + 1] - start) * ordered[index].weight
                index += 1
                start = starts[index]
            total += (end - start) * (ordered[index].weight if ordered else 1)
        return total

    busy = _union((item.start, item.end) for item in work)
    computing = _union((item.start, item.end) for item in work if not is_collective(item.name))
    watched = [*busy, *((stretch.start, stretch.end) for stretch in ordered)]
    if busy and ordered:
        edges = ((busy[0][0], ordered[0].start), (ordered[-1].end, busy[-1][1]))
        watched += [(start, end) for start, end in edges if start < end]
    busy_ns = length(busy)
    return busy_ns, length(_union(watched)) - busy_ns, busy_ns - length(computing)
