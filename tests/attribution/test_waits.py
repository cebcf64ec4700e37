"""Waits for other ranks, on made-up events. Times are milliseconds."""

import pytest

from trainer_plugins.attribution.communication import LabelOwners, OpenLabels
from trainer_plugins.attribution.events import BACKWARD_CALL, LAYER, NODE, NOTE, OP, Events, Span, Stretch
from trainer_plugins.attribution.sweep import Attribution

MAIN, WORKER, MS = 1, 2, 1_000_000


def span(kind, name, start, end, thread=MAIN, **fields):
    return Span(kind, name, thread, round(start * MS), round(end * MS), **fields)


def layer(name, start, end):
    return span(LAYER, name, start, end, layer=name)


def gloo(name, start, end, thread=WORKER):
    return span(NOTE, f"gloo:{name}", start, end, thread)


def attributed(*spans):
    totals = Attribution(lambda op: False, live=True)
    totals.feed(Events(MAIN, [Stretch(0, 200 * MS, 0)], list(spans)))
    return totals


def waits(*spans):
    host = attributed(*spans).steps[0].host
    assert sum(host.values()) == 200 * MS
    return {name: round(time / MS, 2) for (name, phase), time in host.items() if phase == "communication"}


def ddp_backward(finished):
    return [
        span(BACKWARD_CALL, "backward", 0, 91),
        span(NODE, "AccumulateGrad", 1, 10, layer="fc"),
        span(OP, "c10d.allreduce_", 8, 9),
        gloo("all_reduce", 9, finished),
        span(NOTE, "copy_bucket_to_grad", 90, 91),
    ]


@pytest.mark.parametrize("finished", [89.9, 60, 130, 9], ids=["in time", "slow wake", "stamped late", "never stamped"])
def test_the_gap_that_ends_a_ddp_backward_pass_is_communication(finished):
    assert waits(*ddp_backward(finished)) == {"fc": 1, "(outside)": 80}


def test_events_of_other_threads_do_not_split_a_wait():
    assert waits(*ddp_backward(90), span(OP, "aten.copy_", 50, 51, WORKER))["(outside)"] == 80


def test_a_slow_layer_stays_slow_while_a_collective_runs_beside_it():
    launch = span(OP, "c10d.allreduce_", 0, 1)
    assert waits(launch, gloo("all_reduce", 1, 40), layer("slow", 1, 81)) == {"(outside)": 1}
    assert waits(launch, gloo("all_reduce", 1, 150), layer("slow", 1, 81), span(OP, "aten.mm", 81, 151)) == {
        "(outside)": 1
    }


def test_an_op_that_ends_with_a_collective_was_not_waiting():
    assert waits(span(OP, "c10d.allreduce_", 0, 1), gloo("all_reduce", 1, 81), span(OP, "aten.mm", 1, 81)) == {
        "(outside)": 1
    }


def test_a_blocking_call_in_a_layer_waits_only_until_its_collective_ends():
    assert waits(layer("fc", 0, 100), span(OP, "c10d.allreduce_", 0, 1), gloo("all_reduce", 3, 31)) == {"fc": 31}


def test_a_handle_that_is_awaited_after_other_work_is_found_by_its_timing():
    spans = [span(OP, "c10d.allreduce_", 0, 1), gloo("all_reduce", 1, 89), span(OP, "aten.mm", 1, 10)]
    assert waits(layer("fc", 0, 90), *spans) == {"fc": 81}


def test_a_wait_inside_a_custom_op_is_found():
    spans = [span(OP, "my.fused", 0, 50), span(OP, "c10d.allreduce_", 10, 11), gloo("all_reduce", 11, 50)]
    assert waits(layer("fc", 0, 50), *spans) == {"fc": 40}


def test_a_barrier_that_ends_the_step_is_communication():
    assert waits(span(OP, "c10d.barrier", 150, 151), gloo("barrier", 151, 199)) == {"(outside)": 50}


def test_a_pending_send_does_not_cover_the_work_done_before_it_is_awaited():
    spans = [span(OP, "c10d.send", 0, 1), gloo("send", 1, 81.05, MAIN), layer("slow", 1, 81)]
    assert waits(*spans, span(OP, "aten.mm", 81.06, 90)) == {"(outside)": 1}


def test_a_reduce_scatter_keeps_its_name_though_gloo_does_an_all_reduce():
    totals = attributed(span(OP, "c10d._reduce_scatter_base_", 150, 151), gloo("all_reduce", 151, 199))
    assert {op for _, _, op, _ in totals.rows} == {"c10d._reduce_scatter_base_", "gloo:reduce_scatter"}


def test_an_fsdp_prefetch_belongs_to_the_layer_that_it_names():
    spans = [layer("net.h.0", 0, 10), layer("net.h.1", 10, 60), span(NOTE, "FSDP::all_gather (h.0)", 20, 50)]
    assert waits(*spans, span(OP, "aten.copy_", 21, 22), span(NOTE, "FSDP::all_gather", 55, 57)) == {
        "net.h.0": 30,
        "net.h.1": 2,
    }


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("_orig_mod.h.1._checkpoint_wrapped_module", "a.h.1"),
        ("1", "a.1"),
        ("h.0", None),
        ("h.1, h.2", None),
        ("", None),
    ],
)
def test_a_label_names_the_outermost_layer_that_alone_ends_in_its_path(path, expected):
    owners = LabelOwners(["", "a.1", "a.h.0", "b.h.0", "a.h.1", "a.h.11"])
    assert owners.layer_of(f"FSDP::all_gather ({path})") == expected


def test_open_labels_follow_nesting_and_survive_a_stray_exit():
    labels, seen = OpenLabels(["h.0"]), []
    for name in (None, "FSDP::all_gather (h.0)", "inner", None, None):
        labels.follow(f"profiler._record_function_{'enter_new' if name else 'exit'}.default", [name])
        seen.append(labels.layer if labels.communicating else False)
    assert seen == [False, "h.0", "h.0", "h.0", False]
