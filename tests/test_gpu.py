"""Live captures on a CUDA or ROCm device. They are skipped where there is none."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.attribution.made_up import own
from trainer_plugins import LayerProfiler, import_traces, profile

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA or ROCm device")

BATCH, WIDTH = 2048, 4096


class Net(nn.Module):
    def __init__(self, checkpointed=False):
        super().__init__()
        self.small, self.wide, self.act = nn.Linear(64, WIDTH), nn.Linear(WIDTH, WIDTH), nn.Tanh()
        self.drop, self.head = nn.Dropout(0.1), nn.Linear(WIDTH, 1)
        self.checkpointed = checkpointed

    def middle(self, x):
        return self.act(self.wide(x))

    def forward(self, x):
        x = self.small(x)
        x = checkpoint(self.middle, x, use_reentrant=False) if self.checkpointed else self.middle(x)
        return self.head(self.drop(x))


class ReadsBack(nn.Module):
    def forward(self, x):
        return x * (x.sum().item() != 0)


def training(model):
    model.cuda()
    optimizer, batch = torch.optim.AdamW(model.parameters()), torch.randn(BATCH, 64, device="cuda")

    def train_step():
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    train_step()
    return train_step


def capture(model, **options):
    return profile(model, training(model), window=2, strict=True, **options)


def test_device_time_adds_up_and_leads_with_the_widest_layer():
    report = capture(Net())
    times = own(report, "device_us")
    assert report.time_metric == "device_us"
    assert max(times, key=times.get) == ("wide", "backward")
    assert not any(layer == "(unknown)" for layer, _ in times)
    assert sum(row["device_us"] for row in report.timings()) == pytest.approx(sum(times.values()))
    assert report.device_time.busy_us + report.device_time.idle_us == pytest.approx(report.step_us, rel=0.1)


def test_kernel_count_agrees_with_torch_profiler():
    model = Net()
    train_step = training(model)
    report = profile(model, train_step, window=2, strict=True)
    with torch.profiler.profile() as profiler:
        train_step()
        torch.cuda.synchronize()
    on_device = [event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    assert report.totals()["kernels"] == sum(not event.is_user_annotation for event in on_device)


def test_backward_and_recomputation_on_the_autograd_thread_keep_their_layers():
    report, flops = capture(Net(checkpointed=True)), 2 * BATCH * WIDTH * WIDTH
    for metric in ("flops", "timed_flops"):
        values = own(report, metric)
        assert [values["wide", phase] for phase in ("forward", "recompute", "backward")] == [flops, flops, 2 * flops]
    assert own(report, "device_us")["wide", "recompute"] > 0


def test_only_the_layer_that_reads_a_value_back_waits_for_the_device():
    assert own(capture(nn.Sequential(Net(), ReadsBack())), "sync_us").keys() == {("1", "forward")}


def test_peak_memory_agrees_with_the_allocator():
    model = Net()
    train_step = training(model)
    torch.cuda.reset_peak_memory_stats()
    train_step()
    expected = torch.cuda.max_memory_allocated()
    assert profile(model, train_step, window=2, strict=True).peak_bytes == pytest.approx(expected, rel=0.01)


def test_device_is_synchronized_only_at_the_edges_of_the_window(monkeypatch):
    model, steps_that_waited, synchronize = Net(), set(), torch.cuda.synchronize
    train_step = training(model)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda *args: (steps_that_waited.add(index), synchronize(*args)))
    with LayerProfiler(model, steps=[0], window=4, strict=True) as profiler:
        for index in range(6):  # noqa: B007
            with profiler.step():
                train_step()
    assert steps_that_waited == {1, 4}


def test_seeded_run_ends_bit_identical():
    def weights(steps):
        torch.manual_seed(0)
        model = Net()
        train_step = training(model)
        with LayerProfiler(model, steps=steps, window=2, strict=True) as profiler:
            for _ in range(5):
                with profiler.step():
                    train_step()
        return model.wide.weight.detach()

    assert torch.equal(weights([1]), weights([100]))


def test_second_capture_sees_the_same_kernels_after_tracing_was_detached():
    assert own(capture(Net()), "kernels") == own(capture(Net()), "kernels")


def test_importing_an_export_gives_the_live_device_times(tmp_path):
    live = capture(Net(), log_dir=tmp_path, export_trace=True)
    imported = import_traces(tmp_path / "plugins" / "layers" / "traces")
    assert own(imported, "device_us") == pytest.approx(own(live, "device_us"))
