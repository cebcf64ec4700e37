"""A window that records no ops, held against one that records them all."""

import itertools
import math
import time
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
import transformers as hf
from torch import nn

from tests.capture.timing.test_window import Naps, Sleepy
from tests.test_architectures import ARCHITECTURES
from tests.training import assert_adds_up, column, flops_by_owner
from trainer_plugins import LayerProfiler, load_reports
from trainer_plugins.capture import private
from trainer_plugins.capture.timing import planner

OUTLINED = [True, True, True]
# In transformers 5 these run ops whose work depends on the values in a tensor, such as indexing.
IRREGULAR = ("gptj", "mixtral", "qwen3_moe", "swin", "whisper")


@pytest.fixture(autouse=True)
def any_model_on_any_machine(monkeypatch):
    """A busy machine disturbs the counted step, and other tests have compiled things."""
    monkeypatch.setattr(planner, "SMALL_STEP", 0)
    monkeypatch.setattr(planner, "DISTURBED_SHARE", math.inf)
    monkeypatch.setattr(private, "has_compiled", lambda: False)


def captured(model, step, *, first=1, batches=None, **options):
    with LayerProfiler(model, steps=[first], strict=True, **options) as profiler:
        for batch in batches or [None] * (first + 4):
            with profiler.step(batch):
                step() if batch is None else step(batch)
    return profiler.last_report


def training(model, loss):
    optimizer = torch.optim.AdamW(model.parameters())

    def step(*batch):
        optimizer.zero_grad()
        loss(*batch).backward()
        optimizer.step()

    return step


def stack(*first):
    model = nn.Sequential(nn.Linear(8, 8), *first, *(nn.Linear(8, 8) for _ in range(4)))
    return model, training(model, lambda batch=None: model(torch.randn(4, 8) if batch is None else batch).sum())


def timed_calls(report):
    """Of the ops that compute. The two instruments see casts, constants and the adding of gradients differently."""
    calls = Counter()
    for row in report.timings():
        if row["flops"] or any(part in row["op"] for part in ("softmax", "norm", "addcdiv")):
            calls[row["layer"], row["phase"], row["op"]] += row["count"]
    return calls


def counts_and_bytes(report):
    names = ("layer", "phase", "calls", "self_ops", "self_flops", "self_allocated_bytes", "self_retained_bytes")
    return [[row[name] for name in names] for row in report.layers()]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture_has_the_same_counts_and_memory_with_and_without_recorded_ops(name):
    auto, sizes, batch = ARCHITECTURES[name]
    model, inputs = auto.from_config(hf.AutoConfig.for_model(name, **sizes)).train(), batch()
    if name in ("llama", "vit"):
        model.gradient_checkpointing_enable({"use_reentrant": name == "vit"})

    def loss():
        torch.manual_seed(0)
        with torch.autocast("cpu", torch.bfloat16, enabled=name == "gpt2"):
            return model(**inputs).loss

    step = training(model, loss)
    fast, full = captured(model, step), captured(model, step, window=1)
    assert (fast.timed_steps, fast.notes, full.context.outlined) == (3, full.notes, [False])
    assert_adds_up(fast)
    is_regular = any(fast.context.outlined) if hf.__version__.startswith("4.") else name not in IRREGULAR
    assert fast.context.outlined == [is_regular] * 3
    if not is_regular:
        return
    assert counts_and_bytes(fast) == counts_and_bytes(full)
    assert (fast.peak_bytes, fast.memory()) == (full.peak_bytes, full.memory())
    assert flops_by_owner(fast.timings()) == flops_by_owner(full.timings())
    assert timed_calls(fast) == timed_calls(full)


def test_each_op_time_from_the_counted_step_says_so(tmp_path):
    model, step = stack()
    captured(model, step, log_dir=tmp_path)
    [stored] = load_reports(tmp_path)
    assert {row["from_counted_step"] for row in stored.timings()} == {True}
    assert "op times are from the counted step" in " ".join(str(stored).split())
    assert {row["from_counted_step"] for row in captured(model, step, window=1).timings()} == {False}


class SlowBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, x, naps):
        context.naps = naps
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        context.naps.take()
        return gradient, None


def test_one_slow_copy_is_named_in_each_phase():
    forward, backward = Naps(), Naps()
    model, step = stack()
    model[2].forward = lambda x: (forward.take(), nn.Linear.forward(model[2], x))[1]
    model[3].forward = lambda x: SlowBackward.apply(nn.Linear.forward(model[3], x), backward)
    report = captured(model, step)
    assert report.context.outlined == OUTLINED
    assert column(report, "self_host_us", "forward")["2"] == forward.per_step(3)
    assert column(report, "self_host_us", "backward")["3"] == backward.per_step(3)


def test_nodes_that_move_from_one_layer_to_the_next_take_their_time_along():
    naps, model, firsts = Naps(), nn.Sequential(nn.Linear(8, 8), nn.Identity(), nn.Identity()), iter([3, 3, 3, 1, 1])
    idle, share = SimpleNamespace(take=lambda: None), [0]

    def chain(x, naps, length):
        return x if not length else chain(SlowBackward.apply(x, naps), naps, length - 1)

    def first(x):
        share[0] = next(firsts)
        return chain(x, naps, share[0])

    model[1].forward, model[2].forward = first, lambda x: chain(x, idle, 4 - share[0])
    report = captured(model, training(model, lambda: model(torch.ones(4, 8)).sum()))
    [cell] = (cell for cell in report.data.cells if (cell.layer, cell.phase) == ("1", "backward"))
    assert report.context.outlined == OUTLINED
    assert min(cell.steps_us) > 0


def test_a_counted_step_that_warmed_up_gives_no_op_times(monkeypatch):
    monkeypatch.setattr(planner, "DISTURBED_SHARE", 0.05)
    model, step = stack(nn.Tanh())
    clock = time.perf_counter_ns
    delays = iter(range(0, 10**15, 10**9))
    # By this clock every op of the counted step takes a second.
    monkeypatch.setattr("trainer_plugins.capture.counting.counted.perf_counter_ns", lambda: clock() + next(delays))
    report = captured(model, step)
    assert report.context.outlined == [True, False, True]
    assert not any(row["from_counted_step"] for row in report.timings())
    assert flops_by_owner(report.timings()) == flops_by_owner(report.ops())


def test_a_hiccup_in_one_small_layer_of_the_counted_step_costs_no_recording(monkeypatch):
    monkeypatch.setattr(planner, "DISTURBED_SHARE", 0.05)
    model, step = stack()
    model[2].forward = lambda x: (time.sleep(0.2), nn.Linear.forward(model[2], x))[1]
    ticks = itertools.count()
    # By this clock only the first op of the counted step takes any time, and that is a second.
    monkeypatch.setattr("trainer_plugins.capture.counting.counted.perf_counter_ns", lambda: min(next(ticks), 1) * 10**9)
    report = captured(model, step)
    assert report.context.outlined == OUTLINED
    assert_adds_up(report)


@pytest.mark.parametrize("where", ["before its node", "after its node"])
def test_a_step_with_hooks_on_its_graph_is_recorded_in_full(where):
    naps = Naps()
    report = captured(*stack(Sleepy(naps, where)))
    assert report.context.outlined == [False, True, True]
    assert column(report, "self_host_us", "backward")["1"] == naps.per_step(3)


def test_the_step_that_makes_the_optimizers_state_stands_for_no_other():
    report = captured(*stack(), first=0)
    assert report.context.outlined == [False, True, True]
    assert "aten.zeros_like" not in {row["op"] for row in report.timings()}


def test_batches_that_are_known_to_vary_are_recorded_in_full():
    report = captured(*stack(), first=3, batches=[torch.randn(size, 8) for size in (2, 3, 4, 5, 6, 7, 8)])
    assert report.context.outlined == [False] * 3
    assert column(report, "timed_flops", "forward")["0"] == 2 * (6 + 7 + 8) / 3 * 64


def test_a_batch_that_differs_unannounced_costs_one_step_and_only_once():
    (model, step), sizes, reports = stack(), iter(range(1, 20)), []
    with LayerProfiler(model, steps=[1, 5], strict=True) as profiler:
        for _ in range(9):
            with profiler.step():
                step(torch.randn(next(sizes), 8))
            reports.append(profiler.last_report)
    assert [reports[index].timed_steps for index in (4, 8)] == [2, 3]
    assert column(reports[4], "timed_flops", "forward")["0"] == 2 * (4 + 5) / 2 * 64


@pytest.mark.parametrize("first", [0, 1], ids=["ops of a timed step", "ops of the counted step"])
def test_outlined_steps_weigh_as_much_as_others_when_a_later_batch_differs(first):
    (model, step), sizes = stack(), iter([2] * (first + 4) + [9, 7])
    report = captured(
        model, lambda: step(torch.randn(next(sizes), 8)), first=first, batches=[None] * (first + 6), window=5
    )
    assert report.context.outlined == [bool(first), True, True, False]
    assert column(report, "timed_flops", "forward")["0"] == 2 * (2 + 2 + 2 + 7) / 4 * 64


class Pooled(nn.Linear):
    def forward(self, *, rows):
        return super().forward(rows).mean(0)


def test_a_batch_that_differs_only_inside_a_layer_is_not_taken_for_the_counted_one():
    model, sizes = Pooled(8, 8), iter([2, 2, 3, 4, 5])
    report = captured(model, training(model, lambda: model(rows=torch.randn(next(sizes), 8)).sum()))
    assert report.context.outlined == [False, False]
    assert column(report, "timed_flops", "forward")[""] == 2 * (4 + 5) / 2 * 64


def test_memory_that_a_step_frees_of_the_step_before_is_the_same_with_and_without_recorded_ops():
    model = nn.Linear(256, 256, bias=False)

    def step():
        model.zero_grad()
        model(torch.ones(1, 256)).sum().backward()

    fast, full = captured(model, step), captured(model, step, window=1)
    assert fast.context.outlined == OUTLINED
    # The weight and one gradient, with a few rows.
    assert fast.peak_bytes == full.peak_bytes == pytest.approx(2 * 4 * 256 * 256, rel=0.02)


def test_a_step_that_trains_fewer_layers_than_the_counted_one_is_left_out():
    model, step = stack()
    frozen = iter([False, False, True, True, True])
    report = captured(model, lambda: (model[0].requires_grad_(not next(frozen)), step()))
    assert report.context.outlined == [False, True]
    assert ("0", "backward") not in flops_by_owner(report.timings())


def test_work_before_the_model_is_forward():
    model, naps = nn.Linear(8, 8), Naps()

    def step():
        x = torch.randn(4, 8)
        naps.take()
        model(x).sum().backward()

    report = captured(model, step)
    assert report.context.outlined == OUTLINED
    assert column(report, "self_host_us", "forward")["(outside)"] == naps.per_step(3)
    assert_adds_up(report)


@pytest.mark.parametrize("first", [0, 1], ids=["after a step with ops", "after one without"])
def test_running_out_of_memory_in_an_outlined_backward_names_the_layer(first):
    (model, step), sizes = stack(), iter([1] * (first + 2) + [2**50])
    greedy = SimpleNamespace(take=lambda: torch.empty(next(sizes)))
    model[3].forward = lambda x: SlowBackward.apply(x, greedy)
    with pytest.raises(RuntimeError), LayerProfiler(model, steps=[first], strict=True) as profiler:
        while True:
            with profiler.step():
                step()
    assert profiler.last_report.notes[0].startswith("The step ran out of memory in 3 (backward).")
