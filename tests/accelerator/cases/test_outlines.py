"""A window whose later steps record only kernels and layers, held against one that records every op."""

import gc
import threading
import time
from collections import Counter
from functools import partial
from itertools import count

import pytest
import torch
import transformers as hf
from torch import nn

from tests.accelerator import llama
from tests.accelerator.cases.test_disturbances import Calls
from tests.accelerator.cases.test_headlines import LOADER_S, Rows, checked
from tests.accelerator.devices import Simulated, patiently
from tests.accelerator.nets import Net, ReadsBack, training
from tests.attribution.made_up import own
from tests.test_architectures import ARCHITECTURES
from trainer_plugins import LayerProfiler, load_reports
from trainer_plugins.capture import private
from trainer_plugins.capture.timing import planner

SPLIT, FULL = [False, True, True], [False] * 3
# Small enough for any device to keep up with the host.
WIDTH = 64
REGULAR = ("bert", "albert", "gpt2", "llama", "gemma2", "t5", "bart", "vit", "convnext", "wav2vec2")


@pytest.fixture(autouse=True)
def any_model(monkeypatch, device):
    if isinstance(device, Simulated):  # The device keeps up with the host.
        device.configure(kernel_us=1, flops_per_s=1e13)
    monkeypatch.setattr(planner, "SMALL_STEP", 0)
    monkeypatch.setattr(private, "has_compiled", lambda: False)


def captured(model, step, window=3):
    with LayerProfiler(model, steps=[1], window=window, strict=True) as profiler:
        for _ in range(2 + window):
            with profiler.step():
                step()
    return profiler.last_report


def in_full(capture):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(planner, "SMALL_STEP", 10**9)
        return capture()


def by_op(report, metric):
    sums = Counter()
    for row in report.timings():
        if row["op"] != "(wait for device)":
            sums[row["layer"], row["phase"], row["op"], str(row["inputs"])] += row[metric] or 0
    return dict(+sums)


def assert_agree(device, fast, full):
    assert (fast.context.outlined, full.context.outlined, fast.notes) == (SPLIT, FULL, full.notes)
    for metric in ("kernels", "ops", "timed_flops", "allocated_bytes"):
        assert own(fast, metric) == pytest.approx(own(full, metric)), metric
    # A free in the loop itself shows only in the allocator's total, which cannot tell two of its least blocks apart.
    retained = [Counter(own(each, "retained_bytes")) for each in (fast, full)]
    assert max(((retained[0] - retained[1]) + (retained[1] - retained[0])).values(), default=0) <= 512
    for metric in ("kernels", "count"):
        assert by_op(fast, metric) == pytest.approx(by_op(full, metric)), metric
    if isinstance(device, Simulated):  # Only there does a kernel take the same time twice.
        assert own(fast, "device_us") == pytest.approx(own(full, "device_us"), rel=1e-3)
        assert by_op(fast, "device_us") == pytest.approx(by_op(full, "device_us"), rel=1e-3)
    assert sum(own(fast, "host_us").values()) == pytest.approx(fast.step_us)
    assert sum(row["host_us"] for row in fast.timings()) <= fast.step_us


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", REGULAR)
def test_an_architecture_has_the_same_kernels_and_memory_with_and_without_recorded_ops(device, name):
    auto, sizes, batch = ARCHITECTURES[name]
    model = auto.from_config(hf.AutoConfig.for_model(name, **sizes)).to(device.torch).train()
    inputs, optimizer = batch(), torch.optim.AdamW(model.parameters())
    if name in ("llama", "vit"):
        model.gradient_checkpointing_enable({"use_reentrant": name == "vit"})

    def step():
        for _ in range(1 + (name == "bert")):
            with torch.autocast(device.torch.type, torch.bfloat16, enabled=name == "gpt2"):
                loss = model(**{key: value.to(device.torch) for key, value in inputs.items()}).loss
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    gc.collect()  # Earlier cases' models would be freed in the middle of a step.
    fast, full = captured(model, step), in_full(lambda: captured(model, step))
    assert_agree(device, fast, full)
    assert fast.peak_bytes == full.peak_bytes


@pytest.mark.parametrize("train", llama.WAYS)
def test_the_trainers_get_the_same_kernels_and_weights_and_every_steps_fetch(device, train, tmp_path):
    job, options = llama.Job(steps=6, accumulation=2), {"steps": [2], "strict": True}
    weights = train(device, tmp_path / "fast", options, job=job)
    in_full(lambda: train(device, tmp_path / "full", options, job=job))
    (fast,), (full,) = load_reports(tmp_path / "fast"), load_reports(tmp_path / "full")
    assert (fast.context.outlined, full.context.outlined) == (SPLIT, FULL)
    with_job = [{owner: n for owner, n in own(each, "kernels").items() if owner[1] != "data"} for each in (fast, full)]
    assert with_job[0] == pytest.approx(with_job[1])
    if train is llama.under_lightning:  # Its fetch moves two tensors for each of two micro-batches.
        assert own(fast, "kernels")["(outside)", "data"] == 4
    assert all(map(torch.equal, weights.values(), train(device, tmp_path / "plain", job=job).values()))


@pytest.mark.parametrize("loader_s", [LOADER_S / 5, LOADER_S], ids=["hidden loader", "slow loader"])
@pytest.mark.parametrize("train", llama.WAYS[:2])
@patiently
def test_a_window_is_not_split_while_the_host_runs_ahead_and_its_steps_are_equally_long(
    device, train, loader_s, tmp_path
):
    report, meter = checked(device, train, tmp_path, 0.105, {"window": 3}, rows=partial(Rows, batch_s=loader_s))
    assert report.context.outlined == FULL
    assert report.context.step_times_us == pytest.approx([meter.step_us] * 3, rel=0.1)


def test_a_wait_is_measured_in_every_step_and_keeps_its_op(device, device_bound):
    model = nn.Sequential(Net(WIDTH), ReadsBack())
    step = training(device, model)
    report = captured(model, lambda: (step(), torch.accelerator.synchronize()))
    assert report.context.outlined == SPLIT
    [(key, waited)] = by_op(report, "sync_us").items()
    assert key[:3] == ("1", "forward", "aten._local_scalar_dense")
    assert waited == pytest.approx(own(report, "sync_us")["1", "forward"])
    assert waited <= by_op(report, "host_us")[key] <= own(report, "host_us")["1", "forward"]
    assert by_op(report, "count")[key] == 1


@pytest.mark.parametrize("slow_steps", [range(5), [3]], ids=["in every step", "once"])
@patiently
def test_a_copy_that_holds_up_the_host_is_named_beside_the_launches_unless_it_was_a_hiccup(sim, slow_steps):
    model, steps = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), Calls(lambda: None)) for _ in range(150))), count()
    step = training(sim, model)
    plain_s = sim.measure(step).step_us / 1e6
    model[7][1].action = lambda: time.sleep(plain_s / 2 * 3 / min(3, len(slow_steps)) * (next(steps) in slow_steps))
    report = captured(model, step)
    found = {finding["kind"]: finding["layers"] for finding in report.findings()}
    assert (report.context.outlined, "launch_bound" in found) == (SPLIT, True)
    assert (found.get("idle_device") == ["7.1"]) == (len(slow_steps) > 1)


def test_a_copy_that_does_other_work_in_later_steps_has_it_measured(device):
    square, calls = torch.ones(64, 64, device=device.torch), iter(range(5))
    model = nn.Sequential(*(Calls(lambda: None) for _ in range(3)), Net(WIDTH))
    step = training(device, model)
    model[1].action = lambda: square.sin() if next(calls) < 3 else (square @ square, square @ square)
    report = captured(model, step)
    assert report.context.outlined == SPLIT
    assert own(report, "kernels")["1", "forward"] == pytest.approx((1 + 2 + 2) / 3)
    rows = {row["op"]: row for row in report.timings() if row["layer"] == "1"}
    assert rows.pop("aten.sin")["count"] == pytest.approx(1 / 3)
    # No recording saw their op, so they go by their own name and have no FLOPs.
    assert sum(row["kernels"] for row in rows.values()) == pytest.approx(4 / 3)
    assert {row["flops"] for row in rows.values()} == {None}
    assert [note[:26] for note in report.notes] == ["The kernels of 1 differed "]


@pytest.mark.parametrize(
    ("sizes", "timed", "outlined"),
    [([2, 2, 9, 9, 9, 9], [9, 9, 9, 9], [False] * 4), ([2, 2, 2, 2, 9, 7], [2, 2, 7], [False, True, False])],
)
def test_a_batch_that_differs_unannounced_costs_at_most_one_step(device, sizes, timed, outlined):
    model, rows = nn.Linear(8, 8).to(device.torch), iter(sizes)
    report = captured(model, lambda: model(torch.ones(next(rows), 8, device=device.torch)).sum().backward(), window=4)
    assert report.context.outlined == outlined
    assert own(report, "timed_flops")["", "forward"] == pytest.approx(2 * 64 * sum(timed) / len(timed))


def test_a_background_threads_launches_are_not_the_layers(device):
    other = torch.ones(8, device=device.torch)

    def in_background():
        (thread := threading.Thread(target=lambda: other.sin().sum().item())).start()
        thread.join()

    model = nn.Sequential(Net(WIDTH), Calls(in_background))
    report = captured(model, training(device, model))
    assert report.context.outlined == SPLIT
    assert ("1", "forward") not in own(report, "kernels") | own(report, "sync_us")


def test_a_graph_that_two_threads_run_is_recorded_in_full(device):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8).to(device.torch))
    report = captured(model, lambda: model[1](model[0](torch.ones(2, 8)).to(device.torch)).sum().backward())
    assert report.context.outlined == FULL


def test_a_tracer_that_detaches_at_every_stop_gets_one_recording(sim, monkeypatch):
    monkeypatch.setenv("TEARDOWN_CUPTI", "1")
    model = Net(WIDTH)
    assert captured(model, training(sim, model)).context.outlined == FULL


def test_an_outline_that_fills_the_tracer_keeps_the_steps_that_it_holds_whole(sim):
    model = Net(WIDTH)
    step = training(sim, model)
    busy_us, kernels = sim.work_of(step)
    sim.configure(trace_limit=int(1.5 * kernels))
    report = captured(model, step)
    assert (report.context.outlined, report.totals()["kernels"]) == ([False, True], kernels)
    assert report.device_time.busy_us == pytest.approx(busy_us, rel=0.02)
    assert by_op(report, "count") == pytest.approx(by_op(captured(model, step, window=1), "count"))


@pytest.mark.parametrize("at", [2, 3, 4])
def test_an_error_in_any_timed_step_keeps_the_steps_before_it(device, at):
    model, steps = nn.Sequential(Net(WIDTH), Calls(lambda: None)), iter(range(5))
    step = training(device, model)
    _, kernels = device.work_of(step)
    model[1].action = lambda: 1 / (next(steps) - at)
    with pytest.raises(ZeroDivisionError), LayerProfiler(model, steps=[1], strict=True) as profiler:
        while True:
            with profiler.step():
                step()
    report = profiler.last_report
    assert (report.context.outlined, report.totals()["kernels"]) == (SPLIT[: at - 2], kernels if at > 2 else None)
    assert not torch.autograd._profiler_enabled()


def test_training_that_ends_between_two_timed_steps_keeps_both_whole(device):
    model = Net(WIDTH)
    step = training(device, model)
    _, kernels = device.work_of(step)

    def capture():
        with LayerProfiler(model, steps=[1], strict=True) as profiler:
            for _ in range(4):
                with profiler.step():
                    step()
        return profiler.last_report

    for report, outlined in ((capture(), SPLIT), (in_full(capture), FULL)):
        assert (report.context.outlined, report.totals()["kernels"]) == (outlined[:2], kernels)
        assert min(report.context.step_times_us) > 0


def test_a_kernel_that_works_on_another_shape_in_later_steps_is_noted_and_the_next_capture_is_full(sim):
    sim.configure(flops_per_s=1e9)
    model, sides = nn.Sequential(Calls(lambda: None), nn.Linear(8, 8).to(sim.torch)), iter([96] * 3 + [8] * 7)
    squares = {side: torch.ones(side, side, device=sim.torch) for side in (96, 8)}
    model[0].action = lambda: (square := squares[next(sides)]).mm(square).sum().item()
    with LayerProfiler(model, steps=[1, 6], strict=True) as profiler:
        for _ in range(10):
            with profiler.step():
                model(torch.ones(2, 8, device=sim.torch)).sum().backward()
                model.zero_grad()
    first, second = profiler.run.captures
    assert [note[:26] for note in first.notes] == ["The kernels of 0 differed "]
    assert (first.context.outlined, second.context.outlined, second.notes) == (SPLIT, FULL, [])


def test_running_out_of_memory_in_an_outlined_step_does_not_blame_the_first_steps_holders(device):
    model, sizes = nn.Sequential(Net(WIDTH), Calls(lambda: None)), iter([1, 1, 1, 2**45])
    step = training(device, model)
    model[1].action = lambda: torch.empty(next(sizes), device=device.torch)
    with pytest.raises(torch.OutOfMemoryError), LayerProfiler(model, steps=[1], strict=True) as profiler:
        while True:
            with profiler.step():
                step()
    said = "The step ran out of memory in 1 (forward). The memory shown is that of an earlier step, which fitted."
    assert profiler.last_report.notes[0] == said


@pytest.mark.parametrize("before", [2, 3])
def test_an_evaluation_between_a_fetch_and_its_step_changes_no_steps_allocations(device, before):
    model = Net(WIDTH)
    step = training(device, model)

    def allocated(evaluates):
        with LayerProfiler(model, steps=[1], strict=True) as profiler:
            for index, _ in enumerate(
                torch.utils.data.DataLoader(range(5), collate_fn=lambda _: torch.ones(1, device=device.torch))
            ):
                if evaluates and index == before:
                    with profiler.activity("evaluation"):
                        pass
                with profiler.step():
                    step()
        return own(profiler.last_report, "allocated_bytes")["(outside)", "optimizer"]

    assert allocated(True) == allocated(False) == in_full(lambda: allocated(True))


def test_ops_that_launch_nothing_keep_their_count_when_batches_differ_now_and_then(device):
    model, rows = nn.Linear(8, 8).to(device.torch), iter([2, 2, 2, 2, 9, 2, 7])
    report = captured(model, lambda: model(torch.ones(next(rows), 8, device=device.torch)).sum().backward(), window=5)
    assert report.context.outlined == [False, True, False, False]
    assert [n for key, n in by_op(report, "count").items() if key[:3] == ("", "forward", "aten.t")] == [1]
