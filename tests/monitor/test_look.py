"""The look on a fake clock. Sleeping in a test runs the lookout's rounds at the times that it asked for."""

import gc
import json
import random
import re
import sys
import threading
import time
import weakref
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from trainer_plugins import LayerProfiler
from trainer_plugins.faults import Faults
from trainer_plugins.monitor import look, stack
from trainer_plugins.monitor.clock import StepClock
from trainer_plugins.monitor.monitor import Monitor
from trainer_plugins.options import parse_options
from trainer_plugins.report.record import Header, Look

MS, LIMIT_MS = 10**6, 10_000


class Calls(nn.Module):
    action = None

    def forward(self, x):
        if self.action:
            self.action()
        return x * 2


def net():
    return nn.Sequential(nn.Linear(2, 2), nn.Sequential(Calls()), Calls())


def line_of(function):
    """Of a lambda."""
    return f"test_look.py:{function.__code__.co_firstlineno}"


class Run:
    def __init__(self, log_dir):
        self.ns, self.wake_ns, self.wakes, self.model = 1, 0, 0, net()
        self.clock, options = StepClock(lambda: self.ns), parse_options(log_dir=log_dir, stuck_after=LIMIT_MS / 1000)
        self.monitor = Monitor(self.model, options, self.clock, Faults(strict=True))
        self.lookout = look.Lookout(self.monitor)
        self.lookout._alarm = self
        self.clock.listeners += [self.monitor, self.lookout]
        self.monitor.part_makers.append(self.lookout.join)

    def set(self, after_ns):
        self.wake_ns = self.ns + after_ns

    def sleep(self, ms):
        end = self.ns + round(ms * MS)
        while self.wake_ns <= end:
            self.ns = max(self.ns, self.wake_ns)
            self.wake_ns, self.wakes = self.ns + self.lookout.check(), self.wakes + 1
        self.ns = end

    def step(self, first_ms=0, second_ms=10):
        self.model[1][0].action, self.model[2].action = lambda: self.sleep(first_ms), lambda: self.sleep(second_ms)
        self.clock.begin_step(self.clock.step + 1)
        self.model(torch.ones(2))
        self.clock.end_step()

    def steps(self, count, ms=10):
        for _ in range(count):
            self.step(0, ms)

    @contextmanager
    def activity(self, name):
        leave = self.clock.enter(name)
        yield
        leave()

    @property
    def looks(self):
        return self.monitor.header.looks

    @property
    def stuck(self):
        return [each for each in self.looks if each.stuck]


@pytest.fixture
def run(tmp_path):
    made = Run(str(tmp_path))
    yield made
    made.monitor.close()


def on_disk(folder):
    (path,) = folder.rglob("*.header.json")
    return json.loads(path.read_text())


@pytest.mark.parametrize("healthy", range(8, 14))
def test_a_stall_of_100_ms_among_steps_of_10_ms_is_caught_wherever_the_thread_is_in_its_sleep(run, healthy):
    run.steps(healthy)
    run.step(100)
    run.steps(5)
    assert [(each.step, each.activity, each.phase, each.layer) for each in run.looks] == [
        (healthy, "training", "forward", "1.0")
    ]


@pytest.mark.parametrize(("ms", "most_wakes"), [(1, 0), (10, 0), (300, 400)])
def test_healthy_steps_of_varying_length_get_no_look_and_wake_the_thread_only_if_long(run, ms, most_wakes):
    draw = random.Random(0)
    run.steps(10, ms)
    run.wakes = 0
    for _ in range(200):
        run.step(0, ms * draw.uniform(0.7, 1.3))
    assert run.looks == []
    assert run.wakes <= most_wakes


def test_a_long_stall_is_looked_at_again_and_keeps_one_look_for_each_place(run):
    run.steps(10)
    run.step(300, 5000)
    assert [each.layer for each in run.looks] == ["1.0", "2"]
    assert 5_300_000 / 2 <= run.looks[1].late_us <= 5_300_000


def test_the_layer_where_a_step_catches_up_after_a_delay_is_not_blamed(run):
    run.steps(10, 200)
    run.step(200, 200)  # It is overdue at 270 ms, by when it has left the layer that was slow.
    run.steps(2, 200)
    run.step(300, 200)
    run.steps(2, 200)
    assert [(each.step, each.layer) for each in run.looks] == [(13, "1.0")]


def test_a_slow_fetch_belongs_to_the_step_that_waits_for_it(run):
    run.steps(10)
    with run.activity("data"):
        run.sleep(200)
    run.steps(2)
    assert [(each.step, each.activity, each.phase, each.layer) for each in run.looks] == [(10, "data", "data", None)]


@pytest.mark.parametrize("name", ["evaluation", "saving"])
def test_labelled_work_between_steps_makes_no_step_overdue(run, name):
    run.steps(10)
    with run.activity(name):
        run.sleep(2000)
    run.steps(10)
    assert run.looks == []


def test_a_stuck_step_is_logged_and_on_disk_once_and_going_on_is_logged_too(run, tmp_path, caplog):
    told = []
    run.monitor.on_stuck.append(told.append)
    run.steps(5)
    run.step(0.98 * LIMIT_MS)
    assert run.stuck == []
    run.step(2.4 * LIMIT_MS)
    assert [(each["step"], each["layer"]) for each in on_disk(tmp_path)["looks"] if each["stuck"]] == [(6, "1.0")]
    run.steps(10)
    assert told == run.stuck
    first, second = caplog.messages
    assert re.match(r"Step 6 is stuck: no progress for 10\.\d s, in the forward of 1.0 at .*test_look.py:", first)
    assert second.startswith("Step 6 is no longer stuck")


def test_the_first_step_can_be_stuck(run):
    run.step(1.2 * LIMIT_MS)
    assert [(each.step, each.layer) for each in run.stuck] == [(0, "1.0")]


def test_the_first_fetch_can_be_stuck_but_not_the_time_before_it(run, tmp_path):
    run.sleep(1.2 * LIMIT_MS)
    assert run.stuck == []
    next(iter(DataLoader([0], collate_fn=lambda _: run.sleep(1.2 * LIMIT_MS))))
    assert [(each["step"], each["activity"], each["stuck"]) for each in on_disk(tmp_path)["looks"]] == [
        (0, "data", True)
    ]
    run.monitor.close()
    assert on_disk(tmp_path)["status"] == "finished"


def test_a_long_evaluation_is_stuck_only_once_it_stops_fetching(run):
    run.steps(5)
    with run.activity("evaluation"):
        for _ in DataLoader(range(4)):
            run.sleep(0.4 * LIMIT_MS)
        assert run.stuck == []
        run.sleep(1.2 * LIMIT_MS)
    assert [each.activity for each in run.stuck] == ["evaluation"]


def test_an_unlabelled_evaluation_that_moves_through_the_model_is_not_stuck(run):
    run.steps(5)
    run.model[1][0].action = run.model[2].action = lambda: run.sleep(700)
    for _ in range(10):
        run.model(torch.ones(2))
    assert run.stuck == []
    run.sleep(1.2 * LIMIT_MS)
    assert [each.activity for each in run.stuck] == ["other"]


def test_a_loop_that_has_ended_without_closing_is_not_stuck(run):
    thread = threading.Thread(target=run.steps, args=(5,))
    thread.start()
    thread.join()
    run.sleep(1.2 * LIMIT_MS)
    assert run.looks == []


def test_looks_stay_bounded_and_keep_what_explains_recurring_stalls():
    header, draw = Header(), random.Random(0)
    look.keep(header, Look(step=0, late_us=1, activity="data", stuck=True))
    for step in range(1000, 1_000_001, 1000):
        source = "often.py:1" if step % 3000 == 0 else "late.py:1" if step > 990_000 else f"noise.py:{step}"
        look.keep(header, Look(step=step, late_us=draw.randrange(10**6), activity="training", source=source))
    often = [each.step for each in header.looks if each.source == "often.py:1"]
    assert len(header.looks) == look.MOST_LOOKS
    assert (often[:2], often[-1], len(often)) == ([3000, 6000], 999_000, look.MOST_AT_ONE_PLACE)
    assert sum(each.source == "late.py:1" for each in header.looks) == 7
    assert header.looks[0].stuck


# The stack, read from another thread


class Seen:
    """Called on the training thread, it has another thread look at it."""

    def __init__(self, model):
        self.names, self.positions = stack.names_of(model), []

    def __call__(self, *_):
        ident = threading.get_ident()
        thread = threading.Thread(target=lambda: self.positions.append(stack.position_of(ident, self.names)))
        thread.start()
        thread.join()

    @property
    def places(self):
        return [(each.phase, each.layer) for each in self.positions]


def test_each_phase_is_told_and_backward_has_no_layer():
    model = net()
    seen = model[1][0].action = Seen(model)
    optimizer = torch.optim.SGD(model.parameters())
    optimizer.register_step_post_hook(seen)
    output = model[2](checkpoint(model[1], model[0](torch.ones(2)), use_reentrant=True))
    output.register_hook(seen)
    output.sum().backward()
    optimizer.step()
    seen()
    assert seen.places == [
        ("forward", "1.0"),
        ("backward", None),
        ("recompute", "1.0"),
        ("optimizer", None),
        (None, None),
    ]


def test_the_line_is_the_users_innermost_and_an_unlabelled_save_is_saving(tmp_path):
    model, positions = net(), []
    names = stack.names_of(model)

    class Pickled:
        def __reduce__(self):
            return (positions.append(stack.position_of(threading.get_ident(), names)) or int), ()

    torch.save(Pickled(), tmp_path / "saved")
    assert positions[0].activity == "saving"
    assert positions[0].source.endswith(f"test_look.py:{Pickled.__reduce__.__code__.co_firstlineno + 1}")


def test_a_look_keeps_no_tensor_alive_and_leaves_the_collector_on():
    class Frees(nn.Module):
        def forward(self, x):
            scratch = x + 1
            reference = weakref.ref(scratch)
            seen()
            del scratch
            return reference()

    model, argument = Frees(), torch.ones(1)
    seen, reference = Seen(model), weakref.ref(argument)
    assert model(argument) is None
    del argument
    assert (reference(), seen.places, gc.isenabled()) == (None, [("forward", "")], True)


# The real thread


def test_the_thread_reports_a_step_while_it_hangs_and_ends_with_the_profiler(tmp_path):
    model, told = net(), threading.Event()
    model[2].action = hang = lambda: told.wait(60)
    with LayerProfiler(model, stuck_after=0.5, log_dir=tmp_path, strict=True) as profiler:
        profiler._monitor.on_stuck.append(lambda stuck: told.set())
        with profiler.step():
            model(torch.ones(2))
    (stuck,) = on_disk(tmp_path)["looks"]
    assert (stuck["layer"], stuck["source"].endswith(line_of(hang))) == ("2", True)
    assert "trainer-plugins-look" not in [thread.name for thread in threading.enumerate()]


def test_a_fault_in_the_look_costs_one_warning(monkeypatch, caplog):
    monkeypatch.setattr(look.Lookout, "check", lambda _: sys.planted)
    with LayerProfiler(net(), steps=[0], window=0) as profiler:
        while not profiler._monitor._for_training_thread:
            time.sleep(0.001)
        for _ in range(3):
            with profiler.step():
                pass
    assert [message[:23] for message in caplog.messages if "planted" in message] == ["Could not watch the run"]
