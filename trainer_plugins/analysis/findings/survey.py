"""What several rules need to know about a report, each worked out once and only if asked for."""

import statistics
from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import cached_property
from typing import TypeVar

from trainer_plugins.analysis.changes import Host
from trainer_plugins.report import tables, units
from trainer_plugins.report.folding import pattern
from trainer_plugins.report.format import (
    BACKWARD,
    DATA,
    DEVICE_WAIT,
    FORWARD,
    OUTSIDE,
    STARTING_UP,
    Cell,
    OpRow,
    Owner,
    ReportData,
    TimingRow,
)
from trainer_plugins.report.layer_tree import LayerTree
from trainer_plugins.report.signatures import Tensor, op_name, tensors

_Row = TypeVar("_Row", OpRow, TimingRow)

# Less than this is within what the operating system's scheduler adds to a step on a busy machine.
MIN_HOST_US = 5_000.0
# Eager PyTorch spends 5 to 100 µs of host time on a launch. A longer gap is other work of the host's.
MAX_GAP_US = 200.0
MIN_SLOW_HOST_SHARE = 0.10


class Survey:
    def __init__(self, data: ReportData, memory_budget: int | None = None) -> None:
        self.data = data
        self.host = Host.of(data.context)
        self.step_us = data.step_us or 0.0
        self.peak_bytes = data.memory.peak_bytes or 0
        self.memory_budget = memory_budget
        self.capacity_bytes = memory_budget or data.memory.capacity_bytes
        self.time_metric = tables.time_metric(data)
        self.on_device = data.device_time is not None

    def of_step(self, time_us: float) -> float:
        return time_us / self.step_us if self.step_us else 0.0

    def of_peak(self, size: float) -> float:
        return size / self.peak_bytes if self.peak_bytes else 0.0

    @cached_property
    def cells(self) -> dict[str, list[Cell]]:
        """By phase."""
        cells = defaultdict(list)
        for cell in self.data.cells:
            cells[cell.phase].append(cell)
        return cells

    def total(self, metric: str, *phases: str) -> float:
        return sum(cell.values.get(metric) or 0 for phase in phases for cell in self.cells[phase])

    def blocked_us(self, *phases: str) -> float:
        return self.total("sync_us", *phases)

    def steps_us(self, cells: Iterable[Cell]) -> list[float]:
        """The leading time of these cells in each timed step."""
        return [sum(times) for times in zip(*(cell.steps_us for cell in cells if cell.steps_us), strict=False)]

    def steadily(self, phase: str, share: float, floor_us: float) -> bool:
        """Whether a phase's host time passes both limits in most steps, so that no single stall can raise an alarm."""
        times, steps = self.steps_us(self.cells[phase]), self.data.context.step_times_us
        if len(times) < 2 or len(times) != len(steps):
            time = self.total("host_us", phase)
            return time >= 4 * floor_us and self.of_step(time) >= share
        shares = [time / step if step else 0.0 for time, step in zip(times, steps, strict=True)]
        return statistics.median_low(times) >= floor_us and statistics.median_low(shares) >= share

    @property
    def busy_us(self) -> float:
        return self.data.device_time.busy_us if self.data.device_time else 0.0

    @cached_property
    def trailing_us(self) -> float:
        """How long a step's device work outlasts the host's part of it. No call in the step is to blame for that."""
        waits = [row.host_us for row in self.select(self.data.timings, [DEVICE_WAIT])]
        return statistics.fmean(waits) if waits else 0.0

    @cached_property
    def idle_us(self) -> float:
        """The device's idle time, less what recording added to the step."""
        if (device := self.data.device_time) is None:
            return 0.0
        context, added = self.data.context, 0.0
        if plain := context.plain_step_us:
            # The clock around a plain step sees neither the fetch before it nor the device's work after it.
            timed = max(self.step_us - self.total("host_us", DATA), plain * (context.overhead or 0))
            added = max(0.0, timed - self.trailing_us - plain)
        return min(self.step_us, max(0.0, device.idle_us - added))

    @property
    def is_starting_up(self) -> bool:
        """A note then says why the device is idle, and to record later steps."""
        return any(STARTING_UP in note for note in self.data.notes)

    @property
    def idle_caveat(self) -> str:
        """A sentence that tells `idle_us` from the summary's idle time, where they differ by enough to see."""
        added = self.data.device_time.idle_us - self.idle_us if self.data.device_time else 0.0
        return f" Recording left it idle for {units.duration(added)} more." * (self.of_step(added) >= 0.01)

    @cached_property
    def unfed_us(self) -> float:
        """The part of `idle_us` that fetching batches may explain."""
        return min(self.idle_us, self.total("host_us", DATA) - self.blocked_us(DATA))

    @cached_property
    def slow_hosts(self) -> dict[Owner, float]:
        """The layers that keep the device idle in every step for far longer than launching takes, and by how much."""
        places = self.data.device_time.idle_places if self.data.device_time else ()
        steady = {(place.layer, place.phase): place.steady_us for place in places if place.layer != OUTSIDE}
        least, found = max(MIN_HOST_US, MIN_SLOW_HOST_SHARE * self.step_us), {}
        for cell in (*self.cells[FORWARD], *self.cells[BACKWARD]) if steady else ():
            usual = (cell.values.get("kernels") or 0) * MAX_GAP_US + (cell.values.get("sync_us") or 0)
            if (excess := steady.get((cell.layer, cell.phase), 0) - usual) >= least:
                found[cell.layer, cell.phase] = min(excess, self.idle_us)
        return found

    @cached_property
    def _signatures(self) -> dict[str, list[int]]:
        indices = defaultdict(list)
        for index, signature in enumerate(self.data.signatures):
            indices[op_name(signature.op)].append(index)
        return indices

    @property
    def op_names(self) -> Collection[str]:
        return self._signatures.keys()

    def name(self, row: OpRow | TimingRow) -> str:
        return op_name(self.data.signatures[row.signature].op)

    def inputs(self, row: OpRow | TimingRow) -> list[Tensor]:
        return list(tensors(self.data.signatures[row.signature].inputs))

    def select(self, rows: list[_Row], names: Iterable[str]) -> list[_Row]:
        wanted = {index for name in names for index in self._signatures.get(name, ())}
        return [row for row in rows if row.signature in wanted] if wanted else []

    def calls(self, names: Iterable[str]) -> list[OpRow] | list[TimingRow]:
        """The calls of these ops in the counted step, or in the timed steps of a report that has none."""
        return self.select(self.data.ops, names) if self.data.ops else self.select(self.data.timings, names)

    def source(self, rows: Iterable[OpRow | TimingRow]) -> str | None:
        return next((self.data.sources[row.source] for row in rows if isinstance(row, OpRow) and row.source >= 0), None)

    def source_of(self, timing: TimingRow) -> str | None:
        """Timed ops have no source line, but the same op of the same layer in the counted step does."""
        counted = self.select(self.data.ops, [self.name(timing)])
        return self.source(row for row in counted if (row.layer, row.phase) == (timing.layer, timing.phase))

    def time_us(self, row: TimingRow) -> float:
        return (row.device_us or 0.0) if self.on_device else row.host_us

    def at_most_all(self, time_us: float) -> float:
        """Kernels on different streams overlap, so their times can add up to more than they take from the step."""
        return min(time_us, self.busy_us) if self.on_device else time_us

    @cached_property
    def tree(self) -> LayerTree:
        return LayerTree(self.data.layers)

    def repeats(self, layers: Iterable[str]) -> list[list[str]]:
        """Groups layers that are copies of one block."""
        groups = defaultdict(list)
        for layer in dict.fromkeys(layers):
            groups[pattern(layer), layer in self.tree.layers and self.tree.layers[layer].type].append(layer)
        return list(groups.values())
