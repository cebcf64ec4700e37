"""What to change, where, and what it is worth."""

from trainer_plugins.report.report import Report
from trainer_plugins.report.tables import Row


def find(report: Report, memory_budget: int | None = None) -> list[Row]:
    return []
