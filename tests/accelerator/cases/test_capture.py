"""Live captures of a plain loop, against the device's own figures."""

import subprocess
import sys

import pytest
import torch
from torch import nn

from tests.accelerator.devices import device_events, patiently, traced
from tests.accelerator.nets import Net, ReadsBack, training
from tests.attribution.made_up import own
from trainer_plugins import LayerProfiler, import_traces, profile

FIRST_PROFILE = """
import sys, torch
from trainer_plugins import profile

if sys.argv[1].startswith("sim"):
    from tests.accelerator import simulated
    simulated.register()
model, batch = torch.nn.Linear(8, 8).to(sys.argv[1]), torch.ones(8, 8, device=sys.argv[1])
print(profile(model, lambda: model(batch).sum().backward(), strict=True).time_metric)
"""


def capture(device, model, **options):
    return profile(model, training(device, model), window=2, strict=True, **options)


def test_device_time_adds_up_and_leads_with_the_widest_layer(device, device_bound):
    report = capture(device, Net(device.width))
    times = own(report, "device_us")
    assert report.time_metric == "device_us"
    assert max(times, key=times.get) == ("wide", "backward")
    assert not any(layer == "(unknown)" for layer, _ in times)
    assert sum(row["device_us"] for row in report.timings()) == pytest.approx(sum(times.values()))
    assert report.device_time.busy_us + report.device_time.idle_us == pytest.approx(report.step_us)


def test_kernel_count_agrees_with_torch_profiler(device):
    model = Net(device.width)
    train_step = training(device, model)
    report = profile(model, train_step, window=2, strict=True)
    assert report.totals()["kernels"] == len(device_events(traced(train_step)))


def test_backward_and_recomputation_on_the_autograd_thread_keep_their_layers(device):
    report, flops = capture(device, Net(device.width, checkpointed=True)), 2 * device.batch * device.width**2
    for metric in ("flops", "timed_flops"):
        values = own(report, metric)
        assert [values["wide", phase] for phase in ("forward", "recompute", "backward")] == [flops, flops, 2 * flops]
    assert own(report, "device_us")["wide", "recompute"] > 0


def test_only_the_layer_that_reads_a_value_back_waits_for_the_device(device):
    waits = own(capture(device, nn.Sequential(Net(device.width), ReadsBack())), "sync_us")
    assert {owner for owner in waits if owner[0] != "(outside)"} == {("1", "forward")}


@pytest.mark.parametrize(("figure", "tolerance"), [("step_us", 0.05), ("busy_us", 0.02), ("peak_bytes", 0.005)])
@patiently
def test_headline_figure_agrees_with_the_device(device, device_bound, figure, tolerance):
    model = Net(device.width)
    train_step = training(device, model)
    truth = device.measure(train_step)
    report = profile(model, train_step, window=2, strict=True)
    ours = getattr(report.device_time if figure == "busy_us" else report, figure)
    assert ours == pytest.approx(getattr(truth, figure), rel=tolerance)


def test_kernels_are_recorded_in_a_process_that_has_not_profiled_before(device):
    done = subprocess.run([sys.executable, "-c", FIRST_PROFILE, str(device.torch)], capture_output=True, text=True)
    assert done.stdout.split() == ["device_us"], done.stderr


def test_device_is_synchronized_only_at_the_edges_of_the_window(device, monkeypatch):
    backend = torch.get_device_module(device.torch)
    model, steps_that_waited, synchronize = Net(device.width), set(), backend.synchronize
    train_step = training(device, model)
    monkeypatch.setattr(backend, "synchronize", lambda *args: (steps_that_waited.add(index), synchronize(*args)))
    with LayerProfiler(model, steps=[0], window=4, strict=True) as profiler:
        for index in range(6):  # noqa: B007
            with profiler.step():
                train_step()
    assert steps_that_waited == {1, 4}


def test_seeded_run_ends_bit_identical(device):
    def weights(steps):
        torch.manual_seed(0)
        model = Net(device.width)
        train_step = training(device, model)
        with LayerProfiler(model, steps=steps, window=2, strict=True) as profiler:
            for _ in range(5):
                with profiler.step():
                    train_step()
        return model.wide.weight.detach()

    assert torch.equal(weights([1]), weights([100]))


def test_second_capture_sees_the_same_kernels_after_tracing_was_detached(device):
    assert own(capture(device, Net(device.width)), "kernels") == own(capture(device, Net(device.width)), "kernels")


def test_importing_an_export_gives_the_live_device_times(device, tmp_path):
    live = capture(device, Net(device.width), log_dir=tmp_path, export_trace=True)
    imported = import_traces(tmp_path / "plugins" / "layers" / "traces")
    assert own(imported, "device_us") == pytest.approx(own(live, "device_us"))
