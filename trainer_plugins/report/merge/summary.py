"""What a set of ranks measured, in a form that merges and travels."""

import math
import zlib
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
from msgspec import DecodeError, Struct, field, msgpack
from msgspec.structs import asdict, replace

from trainer_plugins.report import tables
from trainer_plugins.report.collectives import local_collectives
from trainer_plugins.report.format import COMMUNICATION, Context, DeviceTime, Layer, Memory, Owner, ReportData
from trainer_plugins.report.merge import detail as details
from trainer_plugins.report.merge.blocks import blocks_of
from trainer_plugins.report.merge.rank_set import Seen, pooled, stated
from trainer_plugins.report.merge.table import Array, Table, joined, table_of
from trainer_plugins.report.rank_format import RankSummary
from trainer_plugins.report.ranks import compared_columns

COLLECTIVE_COLUMNS = ("calls", "bytes", "wait_us")
# Reports keep a tenth of a microsecond of each step's times, and whole numbers travel in a third of the space.
TICKS_PER_US = 10


class RankRecord(Struct, array_like=True):
    """All that is kept of each single rank."""

    summary: RankSummary
    step: int
    timed_steps: int
    context: Context
    device_time: DeviceTime | None


class Summary(Struct, kw_only=True):
    """The empty summary is that of no rank.

    `records` are grouped by the blocks that their ranks hold. `cells` has a row per layer and phase of `layers()`;
    `steps` has the same rows' own time in each timed step, and lacks those that only sum their children. `gaps` names
    the values that some rank could not work out: a layer, a phase or a collective, and a column.
    """

    records: dict[tuple[str, ...], list[RankRecord]] = field(default_factory=dict)
    layers: dict[Layer, Seen] = field(default_factory=dict)
    notes: dict[str, Seen] = field(default_factory=dict)
    unmeasured: dict[tuple[str, str], Seen] = field(default_factory=dict)
    extra_metrics: dict[str, Seen] = field(default_factory=dict)
    uncounted_ops: frozenset[str] = frozenset()
    cells: Table = field(default_factory=Table)
    steps: Table = field(default_factory=Table)
    collectives: Table = field(default_factory=Table)
    gaps: frozenset[tuple[str, str, str]] = frozenset()
    detail: details.Detail = field(default_factory=details.Detail)
    memory: Memory | None = None


def _record(data: ReportData, times: Mapping[Owner, float]) -> tuple[tuple[str, ...], RankRecord]:
    block_of = blocks_of(data.layers)
    blocks = tuple(dict.fromkeys(block_of.values()))
    work: dict[str, float] = defaultdict(float)
    wait: dict[str, float] = defaultdict(float)
    for (layer, phase), time in times.items():
        (wait if phase == COMMUNICATION else work)[block_of[layer]] += time
    summary = RankSummary(data.context.rank, data.step_us, None, None, data.memory.peak_bytes)
    if tables.time_metric(data) in data.unmeasured:
        summary.block_work_us = summary.block_wait_us = [None] * len(blocks)
    else:
        summary.work_us, summary.wait_us = math.fsum(work.values()), math.fsum(wait.values())
        summary.block_work_us = [round(work[block], 1) for block in blocks]
        summary.block_wait_us = [round(wait[block], 1) for block in blocks]
    return blocks, RankRecord(summary, data.step, data.timed_steps, data.context, data.device_time)


def summarise(data: ReportData) -> Summary:
    """The summary of the one rank that made `data`."""
    if data.ranks is not None:
        raise ValueError(f"The report of step {data.step} already covers several ranks. Merge the ranks' own reports.")
    rank, metric = data.context.rank, tables.time_metric(data)
    times = {(cell.layer, cell.phase): float(cell.values.get(metric) or 0) for cell in data.cells}
    blocks, record = _record(data, times)
    columns = compared_columns(data)
    rows = {(row["layer"], row["phase"]): row for row in tables.layer_rows(data)}
    positions = [str(position) for position in range(data.timed_steps)]
    steps = {
        (cell.layer, cell.phase): {str(step): round(time * TICKS_PER_US) for step, time in enumerate(cell.steps_us)}
        for cell in data.cells
    }
    collectives = {(stat.layer, stat.collective): asdict(stat) for stat in local_collectives(data)}
    cells = table_of(rows, columns, rank)
    gaps = {(*cells.rows[row], cells.columns[column]) for row, column in np.argwhere(cells.count == 0)}
    gaps |= {(*key, name) for key, row in collectives.items() for name in ("calls", "bytes") if row[name] is None}
    return Summary(
        records={blocks: [record]},
        layers=stated(data.layers, rank),
        notes=stated(data.notes, rank),
        unmeasured=stated(data.unmeasured.items(), rank),
        extra_metrics=stated(data.extra_metrics, rank),
        uncounted_ops=frozenset(data.uncounted_ops),
        cells=cells,
        steps=table_of(steps, positions, rank),
        collectives=table_of(collectives, COLLECTIVE_COLUMNS, rank),
        gaps=frozenset(gaps),
        detail=details.detail_of(data, times),
        memory=replace(data.memory, peak_rank=rank),
    )


def _fullness(memory: Memory) -> tuple[int, int]:
    return -1 if memory.peak_bytes is None else memory.peak_bytes, -memory.peak_rank


def combine(left: Summary, right: Summary) -> Summary:
    """The summary of the ranks of both. Neither is changed."""
    return Summary(
        records={key: left.records.get(key, []) + right.records.get(key, []) for key in left.records | right.records},
        layers=pooled(left.layers, right.layers),
        notes=pooled(left.notes, right.notes),
        unmeasured=pooled(left.unmeasured, right.unmeasured),
        extra_metrics=pooled(left.extra_metrics, right.extra_metrics),
        uncounted_ops=left.uncounted_ops | right.uncounted_ops,
        cells=joined(left.cells, right.cells),
        steps=joined(left.steps, right.steps),
        collectives=joined(left.collectives, right.collectives),
        gaps=left.gaps | right.gaps,
        detail=details.chosen(left.detail, right.detail),
        memory=max(filter(None, (left.memory, right.memory)), key=_fullness, default=None),
    )


def _pack_array(array: Array) -> tuple[str, tuple[int, ...], bytes]:
    # Column by column, since a column's values resemble each other and compress better together.
    return array.dtype.str, array.shape, array.tobytes(order="F")


def _unpack_array(_: type, packed: Any) -> Array:
    dtype, shape, content = packed
    return np.frombuffer(content, dtype).reshape(shape, order="F")


def encode(summary: Summary) -> bytes:
    summary = replace(summary, detail=details.pruned(summary.detail))
    return zlib.compress(msgpack.encode(summary, enc_hook=_pack_array))


def decode(payload: bytes) -> Summary:
    try:
        return msgpack.decode(zlib.decompress(payload), type=Summary, dec_hook=_unpack_array)
    except (zlib.error, DecodeError) as error:
        raise ValueError(f"not a summary of ranks: {error}") from error
