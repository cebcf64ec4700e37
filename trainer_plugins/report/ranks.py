"""The tables that compare ranks. A report of one rank has them too."""

from collections.abc import Collection

from msgspec.structs import asdict

from trainer_plugins.report import tables
from trainer_plugins.report.collectives import local_collectives
from trainer_plugins.report.folding import number_ranges
from trainer_plugins.report.format import ReportData
from trainer_plugins.report.rank_format import Ranks, RankStat
from trainer_plugins.report.tables import Row

SELF = "self_"
_MAX_RUNS_NAMED = 8


def describe_ranks(ranks: Collection[int]) -> str:
    """`rank 3`, or `ranks 0-2, 7`."""
    runs = number_ranges(ranks).split(",")
    named = ", ".join(runs[:_MAX_RUNS_NAMED]) + (" and others" if runs[_MAX_RUNS_NAMED:] else "")
    return f"{'rank' if len(ranks) == 1 else 'ranks'} {named}"


def compared_columns(data: ReportData) -> list[str]:
    """The columns of `layers()` that add up and were measured."""
    metrics = [name for name in tables.metric_names(data) if name not in data.unmeasured]
    return ["calls", *metrics, *(SELF + name for name in metrics)]


def rank_rows(data: ReportData, metrics: Collection[str] | None = None) -> list[Row]:
    """A row per layer, phase and measured metric, or only for `metrics`."""
    ranks = data.ranks or Ranks()
    columns = [name for name in compared_columns(data) if metrics is None or name in metrics]
    stored = {(stat.layer, stat.phase, stat.metric): stat for stat in ranks.stats}
    everyone = (data.world_size - len(data.missing_ranks), data.context.rank) if data.ranks else (1, data.context.rank)
    rows = []
    for row in tables.layer_rows(data):
        layer, phase = row["layer"], row["phase"]
        holders, first = ranks.holders.get(layer, everyone)
        for metric in columns:
            if (value := row[metric]) is not None:
                stat = stored.get((layer, phase, metric))
                rows.append(asdict(stat or RankStat(layer, phase, metric, holders, value, value, value, first)))
    return rows


def collective_rows(data: ReportData) -> list[Row]:
    """A row per layer and kind of collective."""
    return [asdict(stat) for stat in (data.ranks.collectives if data.ranks else local_collectives(data))]
