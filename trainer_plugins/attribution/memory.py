"""Replays allocations and frees to find the peak, who held it, and what each layer retained."""

from array import array
from bisect import bisect_right
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, groupby, pairwise, repeat
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainer_plugins.report.format import (
    BACKWARD,
    COMMUNICATION,
    FORWARD,
    HOLDER_KINDS,
    OPTIMIZER,
    OTHER,
    OUTSIDE,
    RECOMPUTE,
    UNKNOWN,
    CurvePoint,
    Owner,
    Stage,
)

CURVE_BUCKETS = 100
_NO_TOTAL = -1
_NOBODY = (OUTSIDE, OTHER)
_KIND_BY_PHASE = {
    FORWARD: "activations",
    RECOMPUTE: "activations",
    COMMUNICATION: "buffers",
    BACKWARD: "backward",
    OPTIMIZER: "optimizer_state",
}

Column = NDArray[Any]
"""A number for each event of a log."""


class Block(NamedTuple):
    """Memory that existed before the log began. `kind` is one of `HOLDER_KINDS`."""

    size: int
    layer: str
    kind: str


class MemoryLog:
    """Allocations and frees in order, over one or more steps.

    `source` is "allocator" or "storages". `existing` is keyed by address. `allocator_bytes` is what the allocator had
    in use at the start, where it knows; the part that `existing` does not explain belongs to `(unknown)`. `totals` has
    the allocator's own count after each event that came with one, and overrules the sum of the sizes.
    """

    def __init__(self, source: str) -> None:
        self.source = source
        self.existing: dict[int, Block] = {}
        self.allocator_bytes: int | None = None
        self.positions = array("q")
        self.addresses = array("Q")
        self.sizes = array("q")
        self.owners: list[Owner] = []
        self.totals = array("q")
        self.step_starts: list[tuple[int, int]] = []
        self.backward_starts: list[int] = []
        self.backward_ends: list[int] = []

    def __len__(self) -> int:
        return len(self.owners)

    def add(self, position: int, address: int, size: int, owner: Owner, total: int | None = None) -> None:
        """Record an allocation, or a free if `size` is not positive."""
        self.positions.append(position)
        self.addresses.append(address)
        self.sizes.append(size)
        self.owners.append(owner)
        self.totals.append(_NO_TOTAL if total is None else total)

    def begin_step(self, position: int) -> None:
        self.step_starts.append((len(self), position))


class History(NamedTuple):
    """A replayed log: the level after each event, and the event at which each block was freed.

    `owners` numbers the events' owners, and `kinds` has the blocks' places in `HOLDER_KINDS`.
    """

    log: MemoryLog
    levels: Column
    freed_at: Column
    owners: Column
    kinds: Column
    existing_freed_at: dict[int, int]
    start_bytes: int
    unexplained_bytes: int


@dataclass
class MemoryUse:
    """What a log shows. `allocated` is summed over its `steps`; the rest are levels.

    `peak_step` is the number of the step that holds the peak.
    """

    source: str
    steps: int
    peak_bytes: int = 0
    peak_owner: Owner | None = None
    at_peak: dict[str, Counter[str]] = field(default_factory=dict)
    allocated: dict[Owner, int] = field(default_factory=dict)
    retained: dict[str, int] = field(default_factory=dict)
    outlived: dict[str, int] = field(default_factory=dict)
    stages: list[Stage] = field(default_factory=list)
    curve: list[CurvePoint] = field(default_factory=list)
    peak_step: int = 0
    history: History | None = field(default=None, compare=False, repr=False)


def replay(log: MemoryLog) -> MemoryUse:
    count, owners, sizes = len(log), log.owners, log.sizes
    existing = dict(log.existing)
    known = sum(block.size for block in existing.values())
    unexplained = 0 if log.allocator_bytes is None else log.allocator_bytes - known
    start_level = level = peak = known + unexplained
    peak_index, unexplained_at_peak = -1, unexplained

    live: dict[int, int] = {}
    freed_at = array("q", [count]) * count
    existing_freed_at: dict[int, int] = {}
    levels = array("q")
    allocated: dict[Owner, int] = defaultdict(int)
    stage_starts: list[int] = []
    running: Owner | None = None
    held: dict[str, int] = defaultdict(int)
    retained: dict[str, int] = {}
    backward_starts = set(log.backward_starts)

    never_freed = _never_freed(log) if log.allocator_bytes is not None else set()
    suspects: set[int] = set()

    def release(made: int, index: int) -> int:
        freed_at[made] = index
        suspects.discard(made)
        if owners[made][1] == FORWARD:
            held[owners[made][0]] -= sizes[made]
        return sizes[made]

    totals = chain(log.totals, repeat(_NO_TOTAL))
    for index, address, size, owner, total in zip(range(count), log.addresses, sizes, owners, totals, strict=False):
        # The profiler's tree lacks a device's frees outside any op or scope, but the next total shows them. They are
        # taken to be the largest blocks that fit, of those that are never seen to go.
        if total != _NO_TOTAL and total - size < level:
            for suspect in sorted(suspects, key=lambda made: (-sizes[made], -made)):
                if sizes[suspect] <= level - (total - size):
                    level -= release(live.pop(log.addresses[suspect]), index)
        if index in backward_starts and sum(held.values()) > sum(retained.values()):
            retained = dict(held)
        # An address that is handed out again was freed, whether or not the log saw it.
        if (made := live.pop(address, None)) is not None:
            level -= release(made, index)
        elif (block := existing.pop(address, None)) is not None:
            existing_freed_at[address] = index
            level -= block.size
        elif size < 0:
            released = min(-size, max(0, unexplained))
            unexplained -= released
            level -= released
        if size > 0:
            live[address] = index
            level += size
            allocated[owner] += size
            if owner[1] == FORWARD:
                held[owner[0]] += size
            if owner != running:
                running = owner
                stage_starts.append(index)
        if total != _NO_TOTAL:
            unexplained, level = unexplained + total - level, total
        if index in never_freed:
            suspects.add(index)
        if level > peak:
            peak, peak_index, unexplained_at_peak = level, index, unexplained
        levels.append(level)
    if count in backward_starts and sum(held.values()) > sum(retained.values()):
        retained = dict(held)

    heights, ends, (distinct, places) = np.asarray(levels), np.asarray(freed_at), _numbered(owners)
    kinds = _holder_kinds(log, distinct, places, ends)
    at_peak: dict[str, dict[str, int]] = defaultdict(partial(defaultdict, int))
    for address, block in log.existing.items():
        if existing_freed_at.get(address, count) > peak_index:
            at_peak[block.layer][block.kind] += block.size
    if unexplained_at_peak > 0:
        at_peak[UNKNOWN]["other"] += unexplained_at_peak
    alive = np.flatnonzero(((np.asarray(sizes) > 0) & (ends > peak_index))[: peak_index + 1])
    for index, kind in zip(alive.tolist(), kinds[alive].tolist(), strict=True):
        at_peak[owners[index][0]][HOLDER_KINDS[kind]] += sizes[index]

    stages, outlived = _fullest_pass(log, levels, freed_at, stage_starts)
    return MemoryUse(
        source=log.source,
        steps=max(1, len(log.step_starts)),
        peak_bytes=peak,
        peak_owner=owners[peak_index] if peak_index >= 0 else None,
        at_peak=defaultdict(Counter, {layer: Counter(held) for layer, held in at_peak.items()}),
        allocated=allocated,
        retained={layer: size for layer, size in retained.items() if size},
        outlived=outlived,
        stages=stages,
        curve=_curve(log, heights, start_level, peak_index),
        peak_step=_step_at(log, peak_index),
        history=History(log, heights, ends, places, kinds, existing_freed_at, start_level, start_level - known),
    )


def _step_at(log: MemoryLog, index: int) -> int:
    return max(0, bisect_right([first for first, _ in log.step_starts], index) - 1)


def _never_freed(log: MemoryLog) -> set[int]:
    """The allocations for which the log has no free."""
    found, live = set[int](), dict[int, int]()
    for index, (address, size) in enumerate(zip(log.addresses, log.sizes, strict=True)):
        if size > 0:
            live[address] = index
            found.add(index)
        else:
            found.discard(live.pop(address, -1))
    return found


def _numbered(owners: list[Owner]) -> tuple[list[Owner], Column]:
    """The distinct owners, and the place of each event's among them."""
    places = {owner: place for place, owner in enumerate(dict.fromkeys(owners))}
    return list(places), np.fromiter(map(places.__getitem__, owners), np.int32, len(owners))


def _holder_kinds(log: MemoryLog, owners: list[Owner], places: Column, freed_at: Column) -> Column:
    """For each event, the place in `HOLDER_KINDS` of what it would be as an allocation."""
    by_phase = (HOLDER_KINDS.index(_KIND_BY_PHASE.get(phase, "other")) for _, phase in owners)
    kinds = np.fromiter(by_phase, np.int8)[places]
    kinds[(kinds == HOLDER_KINDS.index("optimizer_state")) & (freed_at < len(log))] = HOLDER_KINDS.index("other")
    made = np.flatnonzero(kinds == HOLDER_KINDS.index("backward"))
    begun, ended = (np.searchsorted(edges, made, "right") for edges in (log.backward_starts, log.backward_ends))
    outlives = freed_at[made] >= np.array([*log.backward_ends, len(log) + 1])[ended]
    # ZeRO sorts the last gradients into its partition once the pass has ended.
    is_outside = np.array([layer == OUTSIDE for layer, _ in owners], bool)[places[made]]
    kinds[made[outlives | (is_outside & (begun > 0) & (begun <= ended))]] = HOLDER_KINDS.index("gradients")
    return kinds


def _fullest_pass(
    log: MemoryLog, levels: "array[int]", freed_at: "array[int]", starts: list[int]
) -> tuple[list[Stage], dict[str, int]]:
    """The stages of the fullest forward and backward pass, and the activations that outlived it."""
    owners, sizes = log.owners, log.sizes
    passes: list[list[tuple[int, int, int]]] = [[]]
    others: dict[str, tuple[int, int, int]] = {}
    after_backward = False
    for first, end in pairwise([*starts, len(log)]):
        phase, run = owners[first][1], (max(levels[first:end]), first, end)
        if phase not in (FORWARD, BACKWARD, RECOMPUTE):
            others[phase] = max(run, others.get(phase, run))
            continue
        if phase == FORWARD and after_backward:
            passes.append([])
        after_backward = phase != FORWARD
        passes[-1].append(run)
    runs = max(passes, key=lambda runs: max(runs, default=()))
    outlived: Counter[str] = Counter()
    if runs and (following := bisect_right(log.backward_ends, runs[-1][1])) < len(log.backward_ends):
        for index in range(runs[0][1], runs[-1][1]):
            if sizes[index] > 0 and freed_at[index] >= log.backward_ends[following] and owners[index][1] == FORWARD:
                outlived[owners[index][0]] += sizes[index]
    stages = []
    for phase, group in groupby((*runs, *others.values()), lambda run: owners[run[1]][1]):
        same = list(group)
        for high, first, end in same:
            output = _output(log, freed_at, first, end) if phase in (FORWARD, RECOMPUTE) else None
            if phase == RECOMPUTE and (end != same[-1][2] or not _is_freed_last(log, freed_at, same[0][1], output)):
                output = None
            stages.append(
                Stage(*owners[first], levels[first] - sizes[first], high, 0 if output is None else sizes[output])
            )
    return stages, dict(outlived)


def _output(log: MemoryLog, freed_at: "array[int]", first: int, end: int) -> int | None:
    """The last allocation to survive a stage, passing over the two statistics that follow a norm's output."""
    sizes = log.sizes
    last = [i for i in range(end - 1, first - 1, -1) if sizes[i] > 0 and freed_at[i] >= end][:3]
    if len(last) < 2:
        return last[0] if last else None
    least = max(map(sizes.__getitem__, last)) / 16
    return next((i for i in last if sizes[i] >= least), None)


def _is_freed_last(log: MemoryLog, freed_at: "array[int]", first: int, made: int | None) -> bool:
    """Backward frees what was recomputed in reverse, except for the output that a reentrant checkpoint holds on to."""
    if made is None:
        return False
    earlier = [freed_at[i] for i in range(first, made) if log.sizes[i] * 16 >= log.sizes[made]]
    return made < max(earlier, default=made) < freed_at[made]


def _curve(log: MemoryLog, levels: Column, start_level: int, peak_index: int) -> list[CurvePoint]:
    """The step that holds the peak, thinned to the lowest, highest and last level of each bucket.

    A bucket is a small part of both the step's events and its length. A level that lasts is the last of its bucket.
    """
    starts = log.step_starts or [(0, log.positions[0] if log.positions else 0)]
    step = _step_at(log, peak_index)
    first, origin = starts[step]
    last = starts[step + 1][0] if step + 1 < len(starts) else len(log)
    unit = 1000 if log.source == "allocator" else 1
    length = log.positions[last - 1] - origin if last > first else 0
    cuts = {first, last}
    for part in range(1, CURVE_BUCKETS):
        cuts.add(first + (last - first) * part // CURVE_BUCKETS)
        cuts.add(bisect_right(log.positions, origin + length * part // CURVE_BUCKETS, first, last))
    kept = set()
    for start, end in pairwise(sorted(cuts)):
        kept |= {start + int(levels[start:end].argmin()), start + int(levels[start:end].argmax()), end - 1}
    return [
        CurvePoint(0.0, levels.item(first - 1) if first else start_level, *_NOBODY),
        *(CurvePoint(max(0, log.positions[i] - origin) / unit, levels.item(i), *log.owners[i]) for i in sorted(kept)),
    ]
