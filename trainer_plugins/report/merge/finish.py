"""Turns the summary of a job's ranks into its report."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean

import numpy as np
from msgspec.structs import replace

from trainer_plugins.report import idle, tables
from trainer_plugins.report.format import (
    COMMUNICATION,
    PHASES,
    Cell,
    Context,
    DeviceTime,
    Layer,
    Memory,
    Number,
    Owner,
    ReportData,
    StepBatch,
)
from trainer_plugins.report.layer_order import depth_first
from trainer_plugins.report.merge import detail
from trainer_plugins.report.merge.rank_set import RankSet, in_order
from trainer_plugins.report.merge.summary import COLLECTIVE_COLUMNS, TICKS_PER_US, RankRecord, Summary
from trainer_plugins.report.merge.table import Array, widened
from trainer_plugins.report.metrics import OF_FULLEST_RANK
from trainer_plugins.report.rank_format import CollectiveStat, Ranks, RankStat, RankSummary
from trainer_plugins.report.ranks import SELF, compared_columns

MAX_RANK_NOTES = 20
# A layer's timings are its slowest rank's when that rank is this far above the mean, by this share of the step.
_LAG_RATIO = 1.25
_LAG_SHARE = 0.02


def finish(summary: Summary, world_size: int) -> ReportData:
    """The report of a job of `world_size` ranks. Those that `summary` lacks are missing."""
    return _Job(summary, world_size).report()


def _number(value: float) -> Number:
    return int(value) if value.is_integer() else value


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return min(max(fmean(known), min(known)), max(known)) if known else None


def _capital(ranks: RankSet) -> str:
    return str(ranks).capitalize()


def _mean_batch(batches: Iterable[StepBatch | None]) -> StepBatch | None:
    """One rank's samples and tokens on average, as the figures are, with the shapes of the largest batch."""
    if not (known := [batch for batch in batches if batch is not None]):
        return None
    samples, tokens = _mean(batch.samples for batch in known), _mean(batch.tokens for batch in known)
    return replace(
        max(known, key=lambda batch: batch.tokens or 0),
        samples=samples and _number(float(samples)),
        tokens=tokens and _number(float(tokens)),
    )


def _context(records: Sequence[RankRecord], timed_steps: int, peak_rank: int) -> Context:
    contexts = [record.context for record in records]
    timed = [record.context for record in records if record.timed_steps and timed_steps]
    times = zip(*(context.step_times_us[:timed_steps] for context in timed), strict=False)
    batches = zip(*(context.timed_batches[:timed_steps] for context in timed), strict=False)
    peaks = [context.peak_flops for context in contexts]
    return replace(
        contexts[0],
        peak_flops=None if None in peaks else _mean(peaks),
        optimizers=list(dict.fromkeys(name for context in contexts for name in context.optimizers)),
        other_models=list(dict.fromkeys(name for context in contexts for name in context.other_models)),
        loss_lines=list(dict.fromkeys(line for context in contexts for line in context.loss_lines)),
        compiled=any(context.compiled for context in contexts),
        complete=all(context.complete for context in contexts),
        step_times_us=[fmean(step) for step in times],
        outlined=timed[0].outlined[:timed_steps] if timed else [],
        plain_step_us=_mean(context.plain_step_us for context in contexts),
        overhead=_mean(context.overhead for context in timed),
        cost_us=max((context.cost_us for context in contexts if context.cost_us is not None), default=None),
        shortage=next((context.shortage for context in contexts if context.shortage is not None), None),
        counted_batch=_mean_batch(context.counted_batch for context in contexts),
        timed_batches=[_mean_batch(step) for step in batches],
        memory_batch=next((context.memory_batch for context in contexts if context.rank == peak_rank), None),
    )


def _device_time(records: Sequence[RankRecord]) -> DeviceTime | None:
    if not (times := [record.device_time for record in records if record.device_time]):
        return None
    places = (
        replace(place, idle_us=place.idle_us / len(times), steady_us=place.steady_us / len(times))
        for time in times
        for place in time.idle_places
    )
    return DeviceTime(
        busy_us=fmean(time.busy_us for time in times),
        idle_us=fmean(time.idle_us for time in times),
        exposed_communication_us=fmean(time.exposed_communication_us for time in times),
        idle_places=idle.longest(places),
    )


class _Job:
    """Who reported, who holds each layer, and who measured each metric."""

    def __init__(self, summary: Summary, world_size: int) -> None:
        self.summary, self.world_size = summary, world_size
        records = (record for group in summary.records.values() for record in group)
        self.records = sorted(records, key=lambda record: record.summary.rank)
        ranks = [record.summary.rank for record in self.records]
        if not ranks:
            raise ValueError("There is no report to merge.")
        if twice := [rank for rank, count in Counter(ranks).items() if count > 1]:
            raise ValueError(f"Two reports say that they are from rank {twice[0]}. Give each rank's once.")
        if ranks[-1] >= world_size:
            raise ValueError(f"A report is from rank {ranks[-1]}, but the job has only {world_size} ranks.")
        self.reporting = RankSet.of(ranks)
        self.missing = RankSet.of(range(world_size)) - self.reporting
        self.memory = summary.memory or Memory()

        self.holders: dict[str, RankSet] = defaultdict(RankSet)
        first: dict[str, Layer] = {}
        self.mixed: dict[str, str] = {}
        for layer, holders in in_order(summary.layers).items():
            self.holders[layer.name] |= holders
            if (known := first.setdefault(layer.name, layer)).type != layer.type and layer.parent is not None:
                self.mixed.setdefault(layer.name, f"{known.type} on some ranks and {layer.type} on {holders}")
        # Pipeline stages can share out one numbered list in any order.
        self.layers = depth_first(first.values(), by_number=True)
        self.place = {layer.name: index for index, layer in enumerate(self.layers)}
        self.owners = sorted(summary.cells.rows, key=lambda owner: (self.place[owner[0]], PHASES.index(owner[1])))

        self.blind: dict[str, RankSet] = defaultdict(RankSet)
        for (metric, _), seen in summary.unmeasured.items():
            self.blind[metric] |= seen.ranks
        for metric, seen in summary.extra_metrics.items():
            self.blind[metric] |= self.reporting - seen.ranks

    def report(self) -> ReportData:
        summary, unmeasured = self.summary, self._unmeasured()
        timed = [] if "host_us" in unmeasured else [record for record in self.records if record.timed_steps]
        timed_steps = min((record.timed_steps for record in timed), default=0)
        data = ReportData(
            step=self.records[0].step,
            timed_steps=timed_steps,
            step_us=_mean(record.summary.step_us for record in timed),
            world_size=self.world_size,
            missing_ranks=list(self.missing),
            uncounted_ops=sorted(summary.uncounted_ops),
            unmeasured=unmeasured,
            extra_metrics=list(in_order(summary.extra_metrics)),
            context=_context(self.records, timed_steps, self.memory.peak_rank),
            device_time=None if "device_us" in unmeasured else _device_time(timed),
            layers=self.layers,
            memory=self.memory,
        )
        data.notes = [*self._own_notes(data, timed), *self._ranks_notes()]
        blocks, summaries = self._heatmap()
        data.ranks = Ranks(
            stats=self._fill_cells(data),
            blocks=blocks,
            summaries=summaries,
            holders={
                layer.name: (len(holders), holders.first)
                for layer in self.layers
                if (holders := self.holders[layer.name]) != self.reporting
            },
            collectives=self._collectives(data),
        )
        detail.restore(data, summary.detail, self.owners, _lagging(data, data.ranks.stats))
        return data

    def _unmeasured(self) -> dict[str, str]:
        """A metric that some ranks lack is kept if every layer that worked has a rank that measured it."""
        working = {self.holders[layer] for layer, _ in self.owners} | {self.reporting}
        reasons: dict[str, str] = {}
        for (metric, reason), ranks in in_order(self.summary.unmeasured).items():
            if metric in OF_FULLEST_RANK:
                lost = self.memory.peak_rank in ranks
            else:
                lost = not all(holders - self.blind[metric] for holders in working)
            if lost:
                reasons.setdefault(metric, reason if ranks == self.reporting else f"{reason} ({ranks})")
        for metric in in_order(self.summary.extra_metrics):
            if not all(holders - self.blind[metric] for holders in working):
                reasons.setdefault(metric, f"it is not set up on {self.blind[metric]}")
        return reasons

    def _own_notes(self, data: ReportData, timed: Sequence[RankRecord]) -> Iterator[str]:
        if self.missing:
            yield f"{_capital(self.missing)} sent no report. Means are over {len(self.reporting)} of {self.world_size}."
        partial = defaultdict(list)
        reasons = dict(reversed(in_order(self.summary.unmeasured).keys()))
        for metric in tables.metric_names(data):
            if self.blind[metric] and metric not in data.unmeasured:
                partial[self.blind[metric], reasons.get(metric, "it is not set up there")].append(metric)
        for (ranks, reason), metrics in partial.items():
            yield f"{_capital(ranks)} did not measure {', '.join(metrics)}: {reason}. Means are over the other ranks."
        if (most := max((record.timed_steps for record in timed), default=0)) > data.timed_steps:
            short = RankSet.of(record.summary.rank for record in timed if record.timed_steps < most)
            yield f"{_capital(short)} timed fewer than {most} steps. Spreads use the first {data.timed_steps}."
        if self.mixed:
            name, types = next(iter(self.mixed.items()))
            yield f"Layers are matched by name, and {len(self.mixed)} differ in type: '{name}' is {types}."

    def _ranks_notes(self) -> Iterator[str]:
        notes = in_order(self.summary.notes)
        yield from (note for note, ranks in notes.items() if ranks == self.reporting)
        some = [f"{_capital(ranks)}: {note}" for note, ranks in notes.items() if ranks != self.reporting]
        yield from some[:MAX_RANK_NOTES]
        if len(some) > MAX_RANK_NOTES:
            yield f"{len(some) - MAX_RANK_NOTES} more notes of single ranks are left out. Set keep_ranks to keep them."

    def _measuring(self, metric: str) -> RankSet:
        return self.reporting - self.blind[metric.removeprefix(SELF)]

    def _holder_counts(self, columns: Sequence[str]) -> Array:
        """For each row and column, how many ranks hold the layer and measured the metric."""
        blind = [self.blind[name.removeprefix(SELF)] for name in columns]
        counts = {holders: [len(holders - ranks) for ranks in blind] for holders in set(self.holders.values())}
        rows = [counts[self.holders[layer]] for layer, _ in self.owners]
        return np.array(rows, dtype=int).reshape(len(rows), len(columns))

    def _fill_cells(self, data: ReportData) -> list[RankStat]:
        """Give `data` the means over all ranks, and return how the holders of each layer differ."""
        columns = compared_columns(data)
        others = [name for name in self.summary.cells.columns if name not in columns]
        table = widened(self.summary.cells, self.owners, columns + others)
        count, low, high, high_rank, total = (
            array[:, : len(columns)] for array in (table.count, table.low, table.high, table.high_rank, table.total())
        )
        holders = self._holder_counts(columns)
        measuring = np.array([len(self._measuring(name)) for name in columns])
        idle = count < holders  # A rank that holds a layer and has no row for it did no work there.
        low, high = np.where(idle, np.fmin(low, 0), low), np.where(idle, np.fmax(high, 0), high)
        mean = np.clip(total / np.maximum(holders, 1), low, high)
        self._add_cells(data, columns, np.where(holders == measuring, mean, total / measuring))

        everyone = len(self.reporting)
        implied = (low == high) & (measuring == everyone) & ((holders == everyone) | (high == 0))
        stored = np.nonzero(~implied)
        high_rank = np.where(count > 0, high_rank, -1)
        values = (array[stored].tolist() for array in (holders, low, mean, high, high_rank))
        stats = []
        for row, column, held, least, middle, most, rank in zip(*stored, *values, strict=True):
            (layer, phase), metric = self.owners[row], columns[column]
            if rank < 0:
                rank = (self.holders[layer] - self.blind[metric.removeprefix(SELF)]).first
            stats.append(RankStat(layer, phase, metric, held, _number(least), _number(middle), _number(most), rank))
        return stats

    def _add_cells(self, data: ReportData, columns: Sequence[str], means: Array) -> None:
        own = [(index, name) for index, name in enumerate(columns) if name == "calls" or name.startswith(SELF)]
        steps = self.summary.steps
        positions = [steps.columns.index(str(position)) for position in range(data.timed_steps)]
        timed = max(1, len(self._measuring(tables.time_metric(data))))
        times = dict(
            zip(steps.rows, (steps.total()[:, positions] / timed / TICKS_PER_US).round(1).tolist(), strict=True)
        )
        for owner, row in zip(self.owners, means.tolist(), strict=True):
            if owner not in times:
                continue
            cell = Cell(*owner, steps_us=times[owner] if any(times[owner]) else [])
            for index, name in own:
                if row[index]:
                    cell.values[name.removeprefix(SELF)] = _number(row[index])
                elif (*owner, name) in self.summary.gaps:
                    cell.values[name.removeprefix(SELF)] = None
            data.cells.append(cell)

    def _heatmap(self) -> tuple[list[str], list[RankSummary]]:
        blocks = sorted({name for held in self.summary.records for name in held}, key=self.place.__getitem__)
        summaries = []
        for held, records in self.summary.records.items():
            column = {name: index for index, name in enumerate(held)}
            columns = [column.get(name) for name in blocks]
            for record in records:
                own = record.summary
                if list(held) != blocks:
                    work = [None if index is None else own.block_work_us[index] for index in columns]
                    wait = [None if index is None else own.block_wait_us[index] for index in columns]
                    own = replace(own, block_work_us=work, block_wait_us=wait)
                summaries.append(own)
        return blocks, sorted(summaries, key=lambda own: own.rank)

    def _collectives(self, data: ReportData) -> list[CollectiveStat]:
        keys = sorted(self.summary.collectives.rows, key=lambda key: (self.place[key[0]], key[1]))
        table = widened(self.summary.collectives, keys, list(COLLECTIVE_COLUMNS))
        metric, stats = tables.time_metric(data), []
        for row, (key, (calls, size, wait)) in enumerate(zip(keys, table.total().tolist(), strict=True)):
            stat = CollectiveStat(*key, None, None, None, None, None)
            if (*key, "calls") not in self.summary.gaps:
                stat.calls = _number(calls / len(self.reporting))
            if (*key, "bytes") not in self.summary.gaps:
                stat.bytes = _number(size / len(self.reporting))
            if metric not in data.unmeasured and table.count[row, -1]:
                stat.wait_us = wait / len(self._measuring(metric))
                stat.max_wait_us, stat.max_rank = float(table.high[row, -1]), int(table.high_rank[row, -1])
            stats.append(stat)
        return stats


def _lagging(data: ReportData, stats: Iterable[RankStat]) -> dict[Owner, int]:
    metric, least = SELF + tables.time_metric(data), _LAG_SHARE * (data.step_us or 0)
    return {
        (stat.layer, stat.phase): stat.max_rank
        for stat in stats
        if stat.metric == metric and stat.phase != COMMUNICATION
        if stat.max >= _LAG_RATIO * stat.mean and stat.max - stat.mean >= least
    }
