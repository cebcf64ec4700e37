"""Follows the checkpointing finding on real models, and measures the peak that it predicted."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from benchmarks import findings as workloads
from trainer_plugins import profile
from trainer_plugins.report.collector import collector_paused


def advice(report, budget):
    return [finding for finding in report.findings(round(budget)) if finding["kind"] == "checkpointing"]


def assert_predicted_both_ways(plain, checkpointed):
    (on,), (off,) = advice(plain, plain.peak_bytes), advice(checkpointed, 2 * plain.peak_bytes)
    assert checkpointed.peak_bytes == pytest.approx(on["predicted_peak_bytes"], rel=0.05)
    assert plain.peak_bytes == pytest.approx(off["predicted_peak_bytes"], rel=0.05)
    assert on["layers"] == off["layers"]
    return on, off


@pytest.mark.parametrize("family", ["gpt2", "llama", "vit"])
def test_transformers_land_within_5_percent_of_the_predicted_peak(family):
    runs = [workloads.checkpointing(family, on, batch=4, layers=6, width=64) for on in (False, True)]
    with collector_paused():  # A full collection in the one timed step would dwarf the recomputing.
        plain, checkpointed = (profile(*run, window=1, strict=True) for run in runs)
    on, off = assert_predicted_both_ways(plain, checkpointed)
    modules = runs[1][0].named_modules()
    assert on["layers"] == [name for name, module in modules if type(module).__name__.endswith(("Block", "Layer"))]
    assert on["predicted_step_us"] > plain.step_us
    assert off["predicted_step_us"] < checkpointed.step_us
    # With the budget that brought each piece of advice, the run that follows it is left alone.
    assert advice(checkpointed, plain.peak_bytes) == advice(plain, 2 * plain.peak_bytes) == []


class Stack(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.reentrant, self.embed = reentrant, nn.Linear(32, 32)
        block = lambda: nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 32), nn.LayerNorm(32))  # noqa: E731
        self.blocks = nn.ModuleList(block() for _ in range(8))

    def forward(self, batch):
        batch = self.embed(batch)
        for block in self.blocks:
            batch = block(batch) if self.reentrant is None else checkpoint(block, batch, use_reentrant=self.reentrant)
        return batch.square().mean()


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_checkpointed_blocks_are_named_and_not_the_layer_that_calls_them(reentrant):
    model = nn.Sequential(Stack(reentrant))
    report = profile(*workloads.trainer(model, lambda: model(torch.randn(1024, 32))), window=1, strict=True)
    (finding,) = advice(report, 100 * report.peak_bytes)
    assert finding["layers"] == [f"0.blocks.{index}" for index in range(8)]


def stack(reentrant, rows=1024, micro_batches=1, **options):
    model, batch = Stack(reentrant), torch.randn(rows, 32)

    def last_loss():
        for _ in range(micro_batches - 1):
            model(batch).backward()
        return model(batch)

    return profile(*workloads.trainer(model, last_loss), strict=True, **{"window": 1, **options})


@pytest.mark.parametrize("options", [{}, {"window": 0}, {"count": False}, {"micro_batches": 3}], ids=str)
def test_the_prediction_holds_for_each_kind_of_capture(options):
    on, _ = assert_predicted_both_ways(stack(None, **options), stack(False, **options))
    assert on["where"] == "blocks.0-7"


def test_the_prediction_holds_for_reentrant_checkpoints_being_removed():
    plain = stack(None)
    (off,) = advice(stack(True), 2 * plain.peak_bytes)
    assert plain.peak_bytes == pytest.approx(off["predicted_peak_bytes"], rel=0.05)


def test_nothing_is_advised_with_no_size_to_plan_for():
    assert stack(None).findings() == stack(False).findings() == []


def test_a_device_that_is_full_of_parameters_gains_nothing():
    report = stack(None, rows=2)
    assert advice(report, report.peak_bytes) == []


def test_a_budget_that_checkpointing_cannot_meet_is_said_so():
    (finding,) = advice(stack(None), 1000)
    assert "will not fit" in finding["change"]
