"""Real jobs of two ranks. Each launch runs many scenarios, and the tests read what it left behind."""

import re

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.distributed import launch
from tests.distributed.jobs.models import BATCH, BLOCKS, DELAY_S, HIDDEN, WIDE, WIDE_LAYERS, WIDTH, Net
from trainer_plugins import load_reports, load_run

DELAY_US = DELAY_S * 1e6
SLOW_LAYER = "blocks.1.act"
STRATEGIES = ["ddp", "fsdp2", "tensor_parallel", "pipeline"]
TRAINERS = ["ddp", "model_parallel", "trainer", "accelerate"]
BLOCK_BYTES = 4 * (2 * WIDTH * HIDDEN + HIDDEN + WIDTH)
HEAD_BYTES = 4 * (2 * WIDTH + 2)
WIDE_BYTES = 4 * WIDE**2


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return launch.run_ranks("plain", tmp_path_factory.mktemp("plain"))


@pytest.fixture(scope="module")
def trainers(tmp_path_factory):
    return launch.run_torchrun("trainers", tmp_path_factory.mktemp("trainers"))


def only(outcome, name):
    (report,) = outcome.reports(name)
    assert (report.world_size, report.missing_ranks) == (2, [])
    return report


def own(report, rank):
    (kept,) = load_reports(f"{report.path.rpartition('/')[0]}/ranks/{rank}")
    return kept


def row(rows, **wanted):
    (found,) = (row for row in rows if wanted.items() <= row.items())
    return found


def assert_bit_identical(outcome, name, unprofiled):
    profiled = outcome.facts(name)
    assert [facts["weights"] for facts in profiled] == [facts["weights"] for facts in outcome.facts(unprofiled)]
    assert [facts["warnings"] for facts in profiled] == [[], []]


def assert_blames(report, layer, phase):
    """The bounds are wide: on a busy machine, ranks also begin their steps tens of milliseconds apart."""
    slow = row(report.ranks(), layer=layer, phase=phase, metric="self_host_us")
    assert (slow["max_rank"], slow["max"] >= DELAY_US) == (1, True)
    fast = own(report, 0)
    assert fast.totals("communication")["host_us"] > DELAY_US / 2
    work = [row for row in fast.layers() if row["phase"] in ("forward", "backward")]
    assert max(row["self_host_us"] for row in work) < DELAY_US / 2


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_delay_is_the_slow_ranks_layer_and_the_fast_ranks_communication(plain, strategy, phase):
    report = only(plain, f"{strategy}-{phase}")
    assert_blames(report, SLOW_LAYER, phase)
    ranks = report.data.ranks
    assert ranks.summaries[1].block_work_us[ranks.blocks.index("blocks.1")] >= DELAY_US
    assert report.totals()["host_us"] == pytest.approx(report.step_us)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_plain_loop_ends_bit_identical_with_nothing_left_behind(plain, strategy):
    assert_bit_identical(plain, f"{strategy}-forward", f"{strategy}-unprofiled")
    assert [(facts["keys"], facts["left"]) for facts in plain.facts(f"{strategy}-forward")] == [(0, []), (0, [])]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_layers_have_the_users_own_names_and_types_and_every_op_has_an_owner(plain, strategy):
    report = only(plain, f"{strategy}-forward")
    layers = {layer.name: layer.type for layer in report.data.layers if not layer.name.startswith("(")}
    assert layers == {name: type(module).__name__ for name, module in Net().named_modules()}
    assert report.uncounted_ops == []
    assert [row for row in (*report.ops(), *report.timings()) if row["layer"] == "(unknown)"] == []


@pytest.mark.parametrize(
    ("strategy", "work_split", "weight_split"), [("ddp", 1, 1), ("fsdp2", 1, 2), ("tensor_parallel", 2, 2)]
)
def test_sharded_work_and_parameters_have_their_local_size(plain, strategy, work_split, weight_split):
    report = only(plain, f"{strategy}-forward")
    flops = row(report.ranks(), layer="blocks.1.up", phase="forward", metric="flops")
    assert flops["min"] == flops["max"] == 2 * BATCH * WIDTH * HIDDEN / work_split
    assert row(report.layers(), layer="blocks.1.up", phase="forward")["timed_flops"] == flops["max"]
    held = row(report.memory(), layer="blocks.1.up")
    assert held["param_bytes"] == held["grad_bytes"] == 4 * (WIDTH * HIDDEN + HIDDEN) / weight_split


def traffic(report, **wanted):
    totals = {}
    for found in report.collectives():
        if found["calls"] and wanted.items() <= found.items():
            calls, size = totals.get(found["collective"], (0, 0))
            totals[found["collective"]] = (calls + found["calls"], size + found["bytes"])
    return totals


def longest_wait(report):
    return max(report.collectives(), key=lambda found: found["max_wait_us"])


def test_ddp_reduces_each_gradient_once(plain):
    report = only(plain, "ddp-forward")
    assert traffic(report) == {"all_reduce": (1, BLOCKS * BLOCK_BYTES + HEAD_BYTES)}
    assert (longest_wait(report)["collective"], longest_wait(report)["max_rank"]) == ("all_reduce", 0)


def test_fsdp_traffic_is_charged_to_the_block_it_is_for_even_when_prefetched(plain):
    report = only(plain, "fsdp2-backward")
    for block in range(BLOCKS):
        expected = {"all_gather": (2, 2 * BLOCK_BYTES), "reduce_scatter": (1, BLOCK_BYTES)}
        assert traffic(report, layer=f"blocks.{block}") == expected
    assert row(report.collectives(), layer="blocks.1", collective="reduce_scatter")["max_wait_us"] > DELAY_US / 2
    assert "all_reduce" not in {found["collective"] for found in report.collectives()}


def test_tensor_parallel_collectives_count_once_though_they_have_two_op_names(plain):
    report = only(plain, "tensor_parallel-forward")
    calls = 2 * BLOCKS - 1  # The first block's input needs no gradient.
    assert traffic(report) == {"all_reduce": (calls, calls * 4 * BATCH * WIDTH)}
    assert row(report.collectives(), layer="blocks.1", collective="all_reduce")["max_wait_us"] > DELAY_US / 2


def test_pipeline_stages_hold_their_own_layers_and_op_detail(plain):
    report = only(plain, "pipeline-forward")
    for layer, rank in (("blocks.0.up", 0), ("blocks.2.up", 1)):
        flops = row(report.ranks(), layer=layer, phase="forward", metric="flops")
        assert (flops["holders"], flops["max_rank"], flops["mean"]) == (1, rank, 2 * BATCH * WIDTH * HIDDEN)
        assert row(report.layers(), layer=layer, phase="forward")["flops"] == flops["mean"] / 2
        assert {op["rank"] for op in report.ops() if op["layer"] == layer} == {rank}
    assert traffic(report) == dict.fromkeys(("send", "recv"), (2, 4 * BATCH * WIDTH))


@pytest.mark.parametrize("fault", ["skips", "fails", "late"])
def test_a_rank_that_misses_a_capture_is_listed_and_the_next_capture_is_whole(plain, fault):
    assert [(report.step, report.missing_ranks) for report in plain.reports(fault)] == [(2, [1]), (6, [])]
    first, second = plain.facts(fault)
    assert (first["keys"], second["keys"]) == (0, 0)
    assert ["It lacks rank 1 of 2." in warning for warning in first["warnings"]] == [True]
    assert len(second["warnings"]) == (0 if fault == "skips" else 1)


def test_another_profiler_on_one_rank_leaves_the_other_ranks_times(plain):
    report = only(plain, "beside")
    assert report.step_us == report.data.ranks.summaries[1].step_us > 0
    assert report.notes[0].startswith("Rank 0 did not measure")


def test_profile_gives_rank_0_the_job_and_other_ranks_themselves_each_time(plain):
    first, second = plain.facts("profile")
    assert first["found"] == [[2, [], 2 * (3 + 6) / 2], [2, [], 2 * (5 + 10) / 2]]
    assert second["found"] == [[1, [], 2 * 6], [1, [], 2 * 10]]


def test_a_profiler_that_is_never_closed_still_writes_its_last_capture_and_exits_quietly(plain):
    assert only(plain, "unclosed").step == 1
    output = plain.output
    if torch.__version__ < "2.10":
        # It announces each connection, and the two ranks' lines interleave.
        output = re.sub(r"\[Gloo\] Rank|is connected to|peer ranks\.|Expected number of .*? is :|[\d\s]", "", output)
    assert output == ""


@pytest.mark.parametrize("name", ["slow-ddp", "slow-fsdp2"])
def test_the_record_names_a_slow_rank_though_all_steps_take_equally_long(plain, name):
    span = plain.facts(name)[0]["header"]["ranks"][0]
    assert (span["ranks"], span["slowest_rank"]) == (2, 1)
    assert span["slowest_work_us"] >= DELAY_US


def test_a_request_on_both_ranks_or_on_one_gives_one_capture_of_both(plain):
    reports = plain.reports("requests")
    assert [(report.trigger, report.missing_ranks) for report in reports[1:]] == [("request", [])] * 2
    assert [facts["warnings"] for facts in plain.facts("requests")] == [[], []]


def test_rank_0_says_which_rank_is_elsewhere_while_it_waits(plain):
    facts = plain.facts("hangs")[0]
    stuck = [(look["rank"], look["layer"], look["waiting"]) for look in facts["header"]["looks"] if look["stuck"]]
    assert stuck == [(1, SLOW_LAYER, False), (0, None, True)]
    (said,) = (warning for warning in facts["warnings"] if warning.startswith("Where the ranks are"))
    assert re.search(rf"rank 1 is in the forward of {SLOW_LAYER} at .*; rank 0 is waiting for other ranks", said)


def test_a_leak_on_rank_1_is_captured_by_all_and_warned_of_by_rank_0(plain):
    run = load_run(plain.folder / "leaks")
    (finding,) = (finding for finding in run.findings() if finding["kind"] == "memory_growth")
    assert (finding["rank"], finding["holder"], finding["layer"]) == (1, "the closure of keep (kept)", SLOW_LAYER)
    # On a busy machine, a capture that a slowdown has asked for may be about to begin, and then serves both.
    (asked,) = (each.step for each in run.header.triggered if each.trigger == "memory_growth")
    assert [report.missing_ranks for report in run.captures if report.step > asked][:1] == [[]]
    assert [sum("On rank 1," in said for said in facts["warnings"]) for facts in plain.facts("leaks")] == [1, 0]


def test_a_rank_that_runs_out_of_memory_says_so_and_gets_it_into_rank_0s_record(plain):
    finding = load_run(plain.folder / "runs-out").findings()[0]
    assert (finding["kind"], finding["rank"], finding["step"], finding["layer"]) == ("out_of_memory", 1, 5, SLOW_LAYER)
    assert finding["evidence"].endswith("the run recovered.")
    assert plain.facts("runs-out")[1]["warnings"][0].startswith("Rank 1 ran out of host memory at step 5")


@pytest.mark.parametrize("name", ["slow-ddp", "slow-fsdp2", "requests", "hangs", "runs-out", "leaks"])
def test_ranks_that_keep_in_touch_end_bit_identical_with_nothing_left_behind(plain, name):
    assert [(facts["same"], facts["keys"], facts["left"]) for facts in plain.facts(name)] == [(True, 0, [])] * 2


def test_the_counted_steps_peak_has_the_parameters_that_fsdp_gathers(plain):
    """It comes in the backward pass of the second layer of four, and is counted here in whole weights."""
    shards, this_and_the_next, its_gradient, being_reduced, reduced_shards = WIDE_LAYERS / 2, 2, 1, 1, 2 / 2
    weights = shards + this_and_the_next + its_gradient + being_reduced + reduced_shards
    for facts in plain.facts("gathered"):
        assert facts["counted"] == pytest.approx(weights * WIDE_BYTES, rel=0.005)


def test_a_timed_steps_peak_adds_only_the_copies_that_gloo_makes_of_the_gradients(plain):
    for facts in plain.facts("gathered"):
        assert facts["counted"] * 0.995 <= facts["timed"] <= facts["counted"] + WIDE_LAYERS * WIDE_BYTES


@pytest.mark.parametrize("name", TRAINERS)
def test_trainers_under_torchrun_name_the_slow_layer_and_end_bit_identical(trainers, name):
    assert_blames(only(trainers, name), f"net.{SLOW_LAYER}", "forward")
    assert_bit_identical(trainers, name, f"{name}-unprofiled")


@pytest.mark.parametrize("name", ["ddp", "trainer"])
def test_scalars_carry_the_mean_and_the_max(trainers, name):
    report = only(trainers, name)
    events = EventAccumulator(report.path.partition("/plugins/")[0]).Reload()
    work = [summary.work_us for summary in report.data.ranks.summaries]
    assert [event.value for event in events.Scalars("layers/step/work_us_max")] == [pytest.approx(max(work))]
    assert [event.value for event in events.Scalars("layers/step/work_us_mean")] == [pytest.approx(sum(work) / 2)]


def test_lightning_ddp_spawn_names_the_slow_layer_and_ends_bit_identical(tmp_path):
    outcome = launch.run_alone("spawn", tmp_path)
    assert_blames(only(outcome, "ddp_spawn"), f"net.{SLOW_LAYER}", "forward")
    assert_bit_identical(outcome, "ddp_spawn", "ddp_spawn-unprofiled")


def test_a_torchrun_restart_ignores_and_deletes_what_the_killed_attempt_left(tmp_path):
    outcome = launch.run_torchrun("restart", tmp_path, "--max-restarts=1")
    assert only(outcome, "restart").totals()["flops"] == 2 * 4
    assert outcome.facts("restart")[0]["keys_removed"] == int((tmp_path / "keys-left").read_text()) > 0
