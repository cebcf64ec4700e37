import re

import pytest
from rich.cells import cell_len

from tests.report.stacks import cell, delay, rename, stack
from trainer_plugins.report.format import DEVICE_METRICS, HOST_METRICS, Cell, DeviceTime
from trainer_plugins.report.merge import merge_reports
from trainer_plugins.reports import Report
from trainer_plugins.views.terminal.text import render


def text(data, width=120, encoding="utf-8", **options):
    return render(Report(data), width=width, encoding=encoding, **options)


def prose(data, **options):
    return " ".join(text(data, **options).split())


def row(printed, name, first="Layer"):
    """The cells of a table's line by heading. Numbers end where their heading does."""
    lines = printed.splitlines()
    lines = lines[next(index for index, line in enumerate(lines) if line.startswith(first)) :]
    line = next(line for line in lines[1:] if line.lstrip("│├└ ").startswith(name))
    return {word[0]: line[: word.end()].rpartition("  ")[2].strip() for word in re.finditer(r"\S+", lines[0])}


def test_the_tree_shows_each_layers_times_work_and_memory():
    shown = row(text(stack(32)), "layers.0-31 ×32")
    expected = {"Share": "94%", "Time": "288 ms", "Forward": "96.0 ms", "Backward": "192 ms", "FLOPs": "288M"}
    assert shown.items() >= (expected | {"Ops": "128", "Retained": "1.28 MB", "Params": "2.56 MB"}).items()


def test_the_glance_has_the_step_and_its_phases():
    data = stack()
    data.context.plain_step_us, data.context.overhead, data.context.cost_us = 50_000, 1.06, 400_000
    data.context.peak_flops = 2e9
    printed = prose(data)
    assert "53.0 ms ± 1.00 ms a step, from 3 timed steps" in printed
    assert "48.0 MFLOP in 28 ops; 906 MFLOP/s; MFU 45%" in printed
    assert "peak 9.00 MB, in forward of head" in printed
    assert "1.06× a plain step (50.0 ms); the capture cost 400 ms" in printed
    phases = [row(text(data), phase, "Phase")["Time"] for phase in ("forward", "backward", "optimizer")]
    assert phases == ["16.0 ms", "32.0 ms", "5.00 ms"]


def test_waiting_for_another_rank_makes_no_layer_look_slow():
    data = stack()
    data.cells.append(Cell("head", "communication", {"host_us": 47_000.0}, [47_000.0] * 3))
    assert row(text(data), "head").items() >= {"Share": "12%", "Time": "12.0 ms", "Comm.": "47.0 ms"}.items()
    narrow = text(data, width=80, sort="time")
    assert "Comm." in narrow
    assert narrow.index("layers.0-3") < narrow.index("└ head")


def test_a_stall_in_the_only_detailed_step_shows_in_the_spread():
    data = stack()
    data.context.step_times_us, data.context.outlined = [80_000, 50_000, 50_000], [False, True, True]
    assert Report(data).spread_us == pytest.approx(30_000 / 3**0.5)


def test_op_times_that_stand_for_other_steps_say_so():
    data = stack()
    assert "op times" not in prose(data)
    data.context.outlined = [False, True, True]
    assert "op times are from 1 of the 3 timed steps" in prose(data)


def test_the_peak_is_set_against_a_budget():
    assert "peak 9.00 MB (1.00 MB over the budget of 8.00 MB)" in prose(stack(), memory_budget=8 * 10**6)
    assert "peak 9.00 MB of 20.0 MB" in prose(stack(), memory_budget=20 * 10**6)


def test_findings_come_before_the_numbers():
    data = stack()
    data.cells.append(Cell("(outside)", "data", {"host_us": 60_000.0}, [60_000.0] * 3))
    data.step_us += 60_000
    [finding] = Report(data).findings()
    printed = prose(data)
    assert printed.index(f"input_bound: {finding['message']}") < printed.index("timed steps")


def test_device_time_leads_when_there_is_one():
    data = stack()
    data.unmeasured, data.device_time = {}, DeviceTime(busy_us=5300, idle_us=47_700, exposed_communication_us=0)
    for each in data.cells:
        each.values["device_us"] = each.values.get("host_us", 0) / 10
    assert row(text(data), "head").items() >= {"Device": "1.20 ms", "Forward": "400 µs", "Host": "12.0 ms"}.items()
    assert "busy 5.30 ms (10%), idle 47.7 ms" in prose(data)


def test_an_untimed_report_shows_a_dash_with_its_reason_and_flops_by_phase():
    data = stack()
    data.timed_steps, data.step_us, data.timings, data.context.step_times_us = 0, None, [], []
    data.unmeasured = dict.fromkeys((*HOST_METRICS, *DEVICE_METRICS), "window is 0")
    printed = prose(data)
    assert "Time – " in printed
    assert re.search(r"Not measured \(.*host_us.*\): window is 0\.", printed)
    assert not re.search(r"\d (µs|ms)", printed)
    assert re.search(r"head .* 4.00M 8.00M ", printed)


def test_flops_are_a_lower_bound_only_where_an_op_is_uncounted():
    data = stack()
    data.uncounted_ops, cell(data, "head").values["uncounted"] = ["my.kernel.default"], 1
    printed = text(data)
    assert [row(printed, name)["FLOPs"] for name in ("(model)", "head", "mlp")] == ["≥48.0M", "≥12.0M", "24.0M"]
    assert "my.kernel.default" in printed


def test_the_slowest_and_the_missing_ranks_are_named():
    ranks = [stack(), stack(), stack()]
    for rank, data in enumerate(ranks):
        data.context.rank = rank
    delay(ranks[1], "head", [80_000] * 3)
    printed = prose(merge_reports(ranks, 5))
    assert "slowest is rank 1, with 133 ms of its own work against a median of 53.0 ms" in printed
    assert "missing ranks 3-4 (2 of 5)" in printed


def crowded():
    data = stack(12)
    data.extra_metrics = ["padded_cells", "cycles", "instructions", "page_faults"]
    cell(data, "head").values |= {"padded_cells": 77, "cycles": 1000, "instructions": 2500, "page_faults": 3}
    data.cells.append(Cell("head", "recompute", {"host_us": 4000.0}))
    data.notes = ["A note that is long enough to need more than one line of a narrow terminal, " * 3]
    rename(data, "layers.3.attn", "layers.3." + "注意力" * 20)
    delay(data, "layers.5.mlp", [50_000] * 3)
    return data


@pytest.mark.parametrize("width", [60, 80, 100, 120])
def test_no_line_is_wider_than_the_terminal_and_no_needed_column_is_lost(width):
    printed = text(crowded(), width)
    assert max(map(cell_len, printed.splitlines())) <= width
    headings = " ".join(line for line in printed.splitlines() if line.startswith("Layer")).split()
    assert {"Forward", "Backward", "Recomp.", "FLOPs", "Ops", "Retained", "padded_cells", "ipc"} <= set(headings)
    assert "2.50" in printed


def test_an_ascii_terminal_gets_ascii():
    printed = text(crowded(), encoding="ascii")
    assert printed.isascii()
    assert "layers.0-2,4,6-11 ?10" in printed


@pytest.mark.parametrize("color", [False, True])
def test_names_and_notes_stay_text(color):
    data = stack()
    rename(data, "head", "[red]a\x1b[2J\nb\u202e")
    data.notes = ["\x1b]0;title\x07"]
    printed = text(data, color=color)
    assert r"[red]a\x1b[2J\nb\u202e" in printed
    assert "\x1b" not in (re.sub("\x1b\\[\\d+m", "", printed) if color else printed)


def test_a_layer_lists_its_ops_with_shapes_rates_and_source():
    printed = text(stack(), layer="layers.1.mlp")
    expected = {"Count": "2", "Time": "2.00 ms", "FLOPs": "2.00M", "FLOP/s": "1.00G", "Bytes/s": "80.0 MB/s"}
    assert row(printed, "aten.mm", "Op ").items() >= expected.items()
    assert "float32[50, 100], float32[100, 100] → float32[50, 100] at model.py:12" in printed
    assert "layers.1.mlp · backward" in printed
    assert "attn" not in printed


def test_a_parent_lists_the_ops_inside_it_with_copies_together():
    assert re.findall(r"(\S+) · forward", text(stack(), layer="layers")) == ["layers.0-3.attn", "layers.0-3.mlp"]
    assert "No ops" in text(stack(), layer="layers", depth=0)


def test_print_and_a_notebook_show_the_same_tree():
    data = stack()
    rename(data, "head", "<b>head")
    report = Report(data)
    assert "layers.0-3 ×4" in str(report)
    assert "layers.0-3 ×4" in report._repr_html_()
    assert "&lt;b&gt;head" in report._repr_html_()
