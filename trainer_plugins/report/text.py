"""A report as terminal text."""

from trainer_plugins.report import units
from trainer_plugins.report.report import Report


def render(report: Report) -> str:
    lines = [f"Step {report.step}: {units.duration(report.step_us)}, peak {units.size(report.peak_bytes)}"]
    for row in report.layers():
        time = units.duration(row[report.time_metric])
        lines.append(f"{row['layer'] or '(model)':<50} {row['phase']:<13} {time:>9} {units.flops(row['flops']):>11}")
    return "\n".join([*lines, *report.notes])
