"""A file of format version 1 must open in every later release. Never write `version_1.json.gz` again.

It is a real capture of two DDP ranks. The model is two blocks, each a `Linear(8, 8)` at batch 4, a `masked_fill` with
`-inf` and a softmax. A custom cost, `out_cells`, counts the outputs of `addmm`.
"""

import gzip
import json
import math
from pathlib import Path

import pytest

from trainer_plugins import load_reports
from trainer_plugins.report.storage import encode
from trainer_plugins.views.html import render_html
from trainer_plugins.views.scalars import scalars

SAMPLE = Path(__file__).with_name("version_1.json.gz")
MATMUL = 2 * 4 * 8 * 8


@pytest.fixture(scope="module")
def report():
    [loaded] = load_reports(SAMPLE)
    return loaded


def within(old, new):
    """Whether `new` has all of `old`. Later releases may add fields at the end of a record."""
    if isinstance(old, dict):
        return all(key in new and within(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return len(old) <= len(new) and all(map(within, old, new))
    return old == new


def test_nothing_in_the_file_is_dropped_on_reading(report):
    stored = json.loads(gzip.decompress(SAMPLE.read_bytes()))
    assert stored.pop("version") == 1
    assert within(stored, json.loads(gzip.decompress(encode(report.data))))


def test_its_tables_mean_what_they_meant(report):
    assert (report.step, report.timed_steps, report.world_size, report.missing_ranks) == (3, 3, 2, [])
    # The first layer's input needs no gradient.
    assert [report.totals(phase)["flops"] for phase in ("forward", "backward")] == [2 * MATMUL, 3 * MATMUL]
    assert report.totals()["out_cells"] == 2 * 4 * 8
    assert report.totals()["host_us"] == pytest.approx(report.step_us, rel=1e-3)
    assert report.memory()[0]["param_bytes"] == 2 * 4 * (8 * 8 + 8)
    assert -math.inf in [row["inputs"].get("value") for row in report.ops()]
    assert {row["layer"] for row in report.timings() if row["op"] == "aten.addmm"} == {"0.fc", "1.fc"}
    assert {row["holders"] for row in report.ranks()} == {2}
    assert "all_reduce" in [row["collective"] for row in report.collectives()]


def test_every_view_shows_it(report):
    assert "out_cells" in str(report)
    assert render_html([report]).lower().startswith("<!doctype html")
    assert scalars(report)["layers/step/flops"] == 5 * MATMUL
