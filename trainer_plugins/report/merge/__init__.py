"""Merges the reports of a job's ranks into one.

Each report becomes a `Summary`. Summaries combine in any order and any grouping to exactly the same result, which
`finish` turns back into a report.
"""

from collections.abc import Sequence
from functools import reduce

from trainer_plugins.report.format import ReportData
from trainer_plugins.report.merge.finish import finish
from trainer_plugins.report.merge.summary import Summary, combine, summarise

__all__ = ["Summary", "combine", "finish", "merge_reports", "summarise"]


def merge_reports(datas: Sequence[ReportData], world_size: int) -> ReportData:
    """One report for a job, from those of its ranks. Each says its rank in `context.rank`."""
    if len(datas) == world_size == 1 and datas[0].context.rank == 0:
        return datas[0]
    return finish(reduce(combine, map(summarise, datas), Summary()), world_size)
