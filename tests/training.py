"""Small training loops, and ways to read their reports, that the engine's tests share."""

from collections import Counter

import pytest
import torch

from trainer_plugins import profile

MATMULS = ("aten.mm", "aten.addmm", "aten.bmm")


def capture(model, *inputs, window=1, loss=lambda output: output.sum(), **options):
    """Profile forward and backward of `model(*inputs)`."""

    def step():
        model.zero_grad()
        loss(model(*inputs)).backward()

    return profile(model, step, window=window, strict=True, **options)


def column(report, name, phase):
    """A column of `layers()` by layer, without its zeros."""
    return {row["layer"]: row[name] for row in report.layers() if row["phase"] == phase and row[name]}


def packet(op):
    return ".".join(op.split(".")[:2])


def owners(rows, op):
    """How often each layer and phase ran `op`, in rows of `ops()` or `timings()`."""
    counts = Counter()
    for row in rows:
        if packet(row["op"]) == op:
            counts[row["layer"], row["phase"]] += row["count"]
    return dict(counts)


def agreed_owners(report, op):
    """The owners of `op`, which must be the same in both instruments."""
    counted = owners(report.ops(), op)
    assert owners(report.timings(), op) == counted
    return counted


def flops_by_owner(rows):
    totals = Counter()
    for row in rows:
        if row["flops"]:
            totals[row["layer"], row["phase"]] += row["flops"]
    return dict(totals)


def agreed_flops(report):
    """FLOPs by layer and phase, which must be the same in both instruments."""
    counted = flops_by_owner(report.ops())
    assert flops_by_owner(report.timings()) == counted
    return counted


def assert_adds_up(report):
    rows = report.layers()
    roots = [row for row in rows if row["parent"] is None]
    assert min(row["self_host_us"] for row in rows) >= 0
    assert sum(row["self_host_us"] for row in rows) == pytest.approx(report.step_us)
    assert sum(row["host_us"] for row in roots) == pytest.approx(report.step_us)
    assert sum(row["host_us"] for row in report.timings()) <= report.step_us
    assert sum(row["ops"] for row in roots) == sum(row["count"] for row in report.ops())
    assert sum(row["self_at_peak_bytes"] for row in report.memory()) == report.peak_bytes


def assert_same_weights(first, second):
    for (name, a), b in zip(first.state_dict().items(), second.state_dict().values(), strict=True):
        assert torch.equal(a, b), name
