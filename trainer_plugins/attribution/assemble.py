"""Builds a report from what the instruments found."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from trainer_plugins.attribution.communication import is_communication_note
from trainer_plugins.attribution.device import is_sync, is_transfer
from trainer_plugins.attribution.events import Args, TensorArg
from trainer_plugins.attribution.memory import MemoryUse
from trainer_plugins.attribution.sweep import Attribution, StepTotals
from trainer_plugins.report import idle, pricing
from trainer_plugins.report.format import (
    ALLOCATION_METRICS,
    COMMUNICATION,
    DEVICE_METRICS,
    DEVICE_WAIT,
    FORWARD,
    HOST_METRICS,
    MODEL,
    OUTSIDE,
    PHASES,
    UNKNOWN,
    Cell,
    DeviceTime,
    IdlePlace,
    Layer,
    MemoryRow,
    Number,
    OpRow,
    Owner,
    ReportData,
    Signature,
    TimingRow,
)
from trainer_plugins.report.layer_order import depth_first

_ROOTS = (Layer(MODEL, None, "model"), Layer(OUTSIDE, None, ""), Layer(UNKNOWN, None, ""))


def _mean(total: Number, steps: int) -> Number:
    """A count per step, which stays a whole number where it can."""
    return int(total // steps) if total % steps == 0 else total / steps


def plain(arg: Any) -> Any:
    """An argument as a report holds it."""
    if isinstance(arg, TensorArg):
        tensor = {"shape": list(arg.shape), "dtype": arg.dtype}
        return tensor if arg.stride is None else {**tensor, "stride": list(arg.stride)}
    return [plain(item) for item in arg] if isinstance(arg, tuple) else arg


class Draft:
    """A report in the making. Add the instruments' results in any order, then `finish`."""

    def __init__(self, data: ReportData) -> None:
        self.data = data
        self._cells: dict[Owner, Cell] = {}
        self._memory: dict[str, MemoryRow] = {}
        self._timed_signatures: dict[Hashable, int] = {}
        self._not_ops: set[int] = set()
        self._sources: dict[str, int] = {}
        self._kernel_names: dict[str, int] = {}

    def cell(self, owner: Owner) -> Cell:
        if (cell := self._cells.get(owner)) is None:
            cell = self._cells[owner] = Cell(*owner)
        return cell

    def memory_row(self, layer: str) -> MemoryRow:
        return self._memory.setdefault(layer, MemoryRow(layer))

    def leave_unmeasured(self, metrics: Iterable[str], reason: str) -> None:
        for metric in metrics:
            self.data.unmeasured.setdefault(metric, reason)

    def add_signature(self, op: str, inputs: dict[str, Any], outputs: list[Any]) -> int:
        self.data.signatures.append(Signature(op, inputs, outputs, {}))
        return len(self.data.signatures) - 1

    def add_op(self, owner: Owner, signature: int, count: Number, source: str | None) -> None:
        index = -1 if source is None else self._sources.setdefault(source, len(self._sources))
        self.data.ops.append(OpRow(owner[0], owner[1], signature, count, index, self.data.context.rank))

    def add_calls(self, calls: Mapping[Owner, Number], steps: int = 1) -> None:
        for owner, count in calls.items():
            if count:
                self.cell(owner).values["calls"] = _mean(count, steps)

    def add_times(self, totals: Attribution, steps: list[int], outlined: Collection[int] = ()) -> None:
        """Add the means over `steps`. The ops of those that are `outlined` have been taken from others."""
        data, count = self.data, len(steps)
        data.timed_steps = count
        separate = [step for step in steps if totals.steps[step] is not totals.later_steps]
        data.context.step_times_us = [totals.steps[step].duration / 1000 for step in separate]
        data.context.outlined = [step in outlined for step in separate]
        data.step_us = (sum(data.context.step_times_us) + totals.later_steps.duration / 1000) / count
        on_device = totals.has_device_work
        if on_device:
            # Subtracting twice leaves two floats whose sum is exactly the step.
            idle_us = max(0.0, data.step_us - totals.busy / 1000 / count)
            data.device_time = DeviceTime(
                busy_us=data.step_us - idle_us,
                idle_us=idle_us,
                exposed_communication_us=totals.exposed_communication / 1000 / count,
                idle_places=_idle_places(
                    totals, [*(totals.steps[step] for step in separate), totals.later_steps], count
                ),
            )
        elif data.context.device == "cpu":
            self.leave_unmeasured(DEVICE_METRICS, "no work on an accelerator was recorded")
        else:
            reason = f"the PyTorch profiler recorded no work on the {data.context.device} device"
            self.leave_unmeasured(DEVICE_METRICS, reason)
            data.notes.append(f"Times are the host's, which does not wait for the device: {reason}.")
        for position, step in enumerate([*(totals.steps[step] for step in separate), totals.later_steps]):
            columns = {"host_us": (step.host, 1000)}
            if on_device:
                columns |= {"device_us": (step.device, 1000), "sync_us": (step.sync, 1000)}
                columns["kernels"] = (step.kernels, 1)
            for metric, (amounts, unit) in columns.items():
                leads = metric == ("device_us" if on_device else "host_us")
                for owner, amount in _split(totals, amounts):
                    cell = self.cell(owner)
                    cell.values[metric] = (cell.values.get(metric) or 0) + amount / unit / count
                    if leads and step is not totals.later_steps:
                        cell.steps_us = cell.steps_us or [0.0] * len(separate)
                        cell.steps_us[position] = round(cell.steps_us[position] * 10 + amount / 100) / 10
        self._add_timings(totals, count, on_device)
        if outlined:
            self._fit_ops_into_layers()

    def _add_timings(self, totals: Attribution, steps: int, on_device: bool) -> None:
        rank, unit = self.data.context.rank, 1000 * steps
        unfused: list[str] = []  # A list for each of thousands of rows would bring on a full collection.
        for (layer, phase, op, args), row in totals.rows.items():
            if not (row.count or row.device):
                continue
            if args is None or row.bypassed or (signature := self._timed_signatures.get((op, args))) is None:
                signature = self._timed_signature(op, args, phase, bypassed=row.bypassed)
            count = _mean(row.count, steps)
            shares = totals.shared.get(layer)
            for share in shares or (None,):
                timing = TimingRow(layer, phase, signature, count, 0, fused=unfused, rank=rank)
                part, timing.from_counted_step = 1.0, totals.has_counted_step
                if share is not None and shares is not None:
                    part, timing.layer, timing.phase = share.fraction, share.layer, share.phase or phase
                    if len(shares) > 1:
                        timing.fused = list(dict.fromkeys(other.layer for other in shares))
                timing.host_us = round(row.host * part / steps) / 1000
                if on_device:
                    timing.device_us, timing.sync_us = row.device * part / unit, row.sync * part / unit
                    timing.kernels = _mean(row.kernels * part, steps)
                    timing.kernel_names = {
                        self._kernel_names.setdefault(name, len(self._kernel_names)): round(time * part / steps) / 1000
                        for name, time in (row.kernel_names or {}).items()
                    }
                self.data.timings.append(timing)

    def count_timed_ops(self) -> None:
        """Let the timed ops stand in for a counted step, which a trace does not have."""
        for row in self.data.timings:
            if row.count and row.signature not in self._not_ops:
                self.add_op((row.layer, row.phase), row.signature, row.count, None)

    def _timed_signature(self, op: str, args: Args | None, phase: str, *, bypassed: bool) -> int:
        key = (op, args)
        if (index := self._timed_signatures.get(key)) is None:
            inputs = {f"arg{position}": plain(arg) for position, arg in enumerate(args or ())}
            index = self._timed_signatures[key] = self.add_signature(op, inputs, [])
            # A wait, a copy or a collective's kernel has no op to price, and does no arithmetic.
            is_idle = op == DEVICE_WAIT or (bypassed and (is_transfer(op) or is_sync(op)))
            if args is None and (phase == COMMUNICATION or is_idle):
                self.data.signatures[index].costs = {"flops": 0, "bytes": None}
        if bypassed or is_communication_note(op):
            self._not_ops.add(index)
        return index

    def _fit_ops_into_layers(self) -> None:
        """Ops are timed in fewer, slower steps than their layers. Shrink those that would exceed their layer's mean."""
        rows: dict[Owner, list[TimingRow]] = defaultdict(list)
        for row in self.data.timings:
            rows[row.layer, row.phase].append(row)
        for owner, own in rows.items():
            # Waits for the device are measured in every step.
            waits = sum([row.sync_us or 0 for row in own])
            room = max(0, (self.cell(owner).values.get("host_us") or 0) - waits)
            if (total := sum([row.host_us for row in own]) - waits) > room:
                for row in own:
                    wait = row.sync_us or 0
                    row.host_us = wait + int((row.host_us - wait) * room / total * 1000) / 1000

    def leave_untimed(self, reason: str) -> None:
        self.leave_unmeasured((*HOST_METRICS, *DEVICE_METRICS, "step_us"), reason)

    def add_memory(self, uses: list[MemoryUse], totals: Attribution | None = None) -> None:
        """Levels come from the fullest of `uses`, and `allocated_bytes` is their mean per step."""
        fullest = max(uses, key=lambda use: use.peak_bytes)
        shared = totals.shared if totals else {}

        def holder(layer: str) -> str:
            return max(shared[layer], key=lambda share: share.fraction).layer if layer in shared else layer

        allocated: dict[Owner, int] = defaultdict(int)
        for use in uses:
            for (layer, phase), size in use.allocated.items():
                allocated[holder(layer), phase] += size
        steps = sum(use.steps for use in uses)
        for owner, size in allocated.items():
            self.cell(owner).values["allocated_bytes"] = _mean(size, steps)
        for layer, size in max((use.retained for use in uses), key=lambda held: sum(held.values())).items():
            values = self.cell((holder(layer), FORWARD)).values
            values["retained_bytes"] = (values.get("retained_bytes") or 0) + size
        for layer, kinds in fullest.at_peak.items():
            held = self.memory_row(holder(layer)).at_peak
            held.update({kind: held.get(kind, 0) + size for kind, size in kinds.items()})
        memory = self.data.memory
        memory.source, memory.peak_bytes, memory.peak_rank = fullest.source, fullest.peak_bytes, self.data.context.rank
        memory.peak_owner = fullest.peak_owner and (holder(fullest.peak_owner[0]), fullest.peak_owner[1])
        memory.curve = [
            type(point)(point.position, point.bytes, holder(point.layer), point.phase) for point in fullest.curve
        ]
        memory.stages = [replace(stage, layer=holder(stage.layer)) for stage in fullest.stages]
        memory.outlived = {holder(layer): size for layer, size in fullest.outlived.items()}

    def leave_without_memory(self, reason: str) -> None:
        self.leave_unmeasured((*ALLOCATION_METRICS, "at_peak_bytes", "peak_bytes"), reason)

    def finish(self, layers: Iterable[Layer]) -> ReportData:
        """Price the ops and return the report. `layers` lists parents before their children."""
        data = self.data
        tree = {layer.name: layer for layer in _ROOTS} | {layer.name: layer for layer in layers}
        data.layers = depth_first(tree.values())
        data.sources, data.kernel_names = list(self._sources), list(self._kernel_names)
        data.cells = list(self._cells.values())
        pricing.price(data)
        place = {layer.name: index for index, layer in enumerate(data.layers)}
        phases = {phase: index for index, phase in enumerate(PHASES)}
        for rows in (data.cells, data.ops, data.timings):
            rows.sort(key=lambda row: (place[row.layer], phases[row.phase]))
        data.memory.rows = sorted(self._memory.values(), key=lambda row: place[row.layer])
        return data


def _idle_places(totals: Attribution, steps: list[StepTotals], count: int) -> list[IdlePlace]:
    idle_ns: dict[Owner, list[float]] = defaultdict(list)
    for step in steps:
        for owner, host in step.host.items():
            idle_ns[owner].append(max(0, host - step.hidden.get(owner, 0)))
    steady = {owner: min(times) / 1000 for owner, times in idle_ns.items() if len(times) == count > 1}
    sums = _split(totals, {owner: sum(times) for owner, times in idle_ns.items()})
    return idle.longest(IdlePlace(*owner, ns / 1000 / count, steady_us=steady.get(owner, 0)) for owner, ns in sums)


def _split(totals: Attribution, amounts: Mapping[Owner, float]) -> Iterator[tuple[Owner, float]]:
    """Hand each shared kernel's amount to the layers that share it."""
    for (layer, phase), amount in amounts.items():
        if layer in totals.shared:
            for share in totals.shared[layer]:
                yield (share.layer, share.phase or phase), amount * share.fraction
        elif amount:
            yield (layer, phase), amount
