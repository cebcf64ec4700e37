"""Exposed communication and an idle device, on made-up numbers."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.report.made_up import MadeUp, tensor
from trainer_plugins.report import idle
from trainer_plugins.report.format import IdlePlace, MemoryRow
from trainer_plugins.report.merge import merge_reports
from trainer_plugins.reports import Report

FLAT, ACTIVATIONS = tensor(10**6), tensor(512, 64)
TRAINER = {"host": "huggingface", "settings": {"gradient_accumulation_steps": 2}}


def communicating(ops, exposed_us=30_000, count=8, **context):
    """A step of 100 ms in which the device is always busy."""
    run = MadeUp("H100", **context).time("body", "backward", 100_000 - exposed_us, device_us=100_000 - exposed_us)
    for op, operand in ops.items():
        time = exposed_us / len(ops)
        run.op("body", "communication", f"c10d.{op}", operand, count=count, host_us=time, device_us=time)
    run.data.memory.rows.append(MemoryRow("body", grad_bytes=32 * 2**20))
    report = run.report()
    report.data.device_time.exposed_communication_us = exposed_us
    return [finding for finding in report.findings() if finding["kind"] == "exposed_communication"]


@pytest.mark.parametrize(
    ("ops", "context", "advice"),
    [
        ({"allreduce_": FLAT}, {}, "once in 4 micro-batches, and run all but the last under model.no_sync()"),
        ({"allreduce_": ACTIVATIONS}, {}, "Tensor parallelism"),
        ({"_allgather_base_": FLAT, "_reduce_scatter_base_": FLAT}, {}, "prefetch"),
        ({"_allgather_base_": FLAT, "_reduce_scatter_base_": FLAT}, {"zero_stage": 3}, "stage3_prefetch_bucket_size"),
        ({"send": ACTIVATIONS}, {}, "more micro-batches"),
        ({"alltoall_base_": FLAT}, {}, "inside one machine"),
    ],
    ids=["DDP", "tensor parallel", "FSDP", "ZeRO-3", "pipeline", "experts"],
)
def test_the_advice_suits_the_strategy(ops, context, advice):
    (finding,) = communicating(ops, **context)
    assert advice in finding["change"] and finding["saves_us"] == 30_000
    assert ("no_sync" in finding["change"]) == ("no_sync" in advice)


def test_ddp_gets_the_hosts_own_settings():
    """30 ms beside 4 × 70 is 9.7% of a step, and beside 2 × 70 it would be 18%."""
    assert communicating({"allreduce_": FLAT}, **TRAINER)[0]["settings"] == {"gradient_accumulation_steps": 8}
    assert communicating({"allreduce_": FLAT}, count=2, **TRAINER)[0]["settings"] == {"ddp_bucket_cap_mb": 4}


def test_a_tenth_of_a_step_is_no_finding():
    assert communicating({"allreduce_": FLAT}, exposed_us=10_000) == []


def idling(*places, rank=0):
    run = MadeUp("H100", rank=rank).time("body", "backward", 24_000, device_us=24_000)
    for layer, phase, time in places:
        run.time(layer, phase, time)
    report = run.report()
    report.data.device_time.idle_places = idle.longest(IdlePlace(*place) for place in places)
    return report


def test_idle_time_is_told_by_phase_and_by_layer_with_copies_as_one():
    routers = [(f"blocks.{index}.router", "forward", 15_000) for index in range(4)]
    (finding,) = idling(*routers, ("(outside)", "other", 16_000)).findings()
    assert (finding["where"], finding["phase"], finding["saves_us"]) == ("blocks.0-3.router", "forward", 76_000)
    assert "76.0 ms of a 100 ms step (76%): 60.0 ms in forward, 16.0 ms in other" in finding["evidence"]


@pytest.mark.parametrize(
    ("times", "where"), [([30_000, 4_000, 4_000, 4_000], "blocks.0"), ([12_000] * 4, "blocks.0-3")]
)
def test_a_copy_that_steadily_takes_far_longer_than_the_others_is_named_alone(times, where):
    report = idling(*((f"blocks.{index}", "forward", time) for index, time in enumerate(times)))
    [place] = report.device_time.idle_places
    report.device_time.idle_places = [IdlePlace(place.layer, place.phase, place.idle_us, place.has_copies, times[0])]
    assert [finding["where"] for finding in report.findings()] == [where]


def test_a_steadily_slow_layer_does_not_take_the_blame_for_a_longer_wait_elsewhere():
    report = idling(("(outside)", "other", 180_000), ("head", "forward", 40_000))
    report.device_time.idle_places[1] = IdlePlace("head", "forward", 40_000, False, 40_000)
    assert [(finding["layers"], finding["phase"]) for finding in report.findings()] == [(["(outside)"], "other")]


def test_idle_time_that_recording_added_is_left_out_and_said():
    report = idling(("head", "forward", 76_000))
    report.data.context.plain_step_us = 80_000
    (finding,) = report.findings()
    assert (
        "idle for 56.0 ms" in finding["evidence"] and "Recording left it idle for 20.0 ms more" in finding["evidence"]
    )


def test_idle_time_that_another_finding_names_is_not_told_twice():
    assert [finding["kind"] for finding in idling(("(outside)", "data", 76_000)).findings()] == ["input_bound"]


def test_the_places_of_a_job_are_means_over_its_ranks():
    ranks = [
        idling(("a", "forward", 60_000)).data,
        idling(("a", "forward", 20_000), ("b", "forward", 40_000), rank=1).data,
    ]
    places = Report(merge_reports(ranks, 2)).device_time.idle_places
    assert places == [IdlePlace("a", "forward", 40_000), IdlePlace("b", "forward", 20_000)]


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.text("abc01.", max_size=3), st.sampled_from(["forward", "data"]), st.integers(0, 99))))
def test_condensing_places_keeps_each_phases_time(places):
    kept = idle.longest(IdlePlace(*place) for place in places)
    assert len(kept) <= 10
    for phase in ("forward", "data"):
        assert sum(place.idle_us for place in kept if place.phase == phase) == sum(
            time for _, own, time in places if own == phase
        )
