"""What a capture costs, beside torch's own tools. Each round runs all of them in turn, in one process."""

import argparse
import gc
import logging
import os
import statistics
import tempfile
import time
import weakref
from collections import defaultdict
from contextlib import nullcontext

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.workloads import DEEP, MID, background_seconds, seconds, show
from trainer_plugins import LayerProfiler
from trainer_plugins.capture.counting.signatures import keys_of


def capture(model, step, **options):
    """Seconds from before the profiler exists until its file and scalars are written, and the report."""

    def run():
        with LayerProfiler(model, steps=[0], log_dir=folder, strict=True, **options) as profiler:
            for _ in range(profiler.options.window + 1):
                with profiler.step():
                    step()
        reports.append(profiler.last_report)
        # The garbage that a capture leaves is part of its cost.
        gc.collect(1)

    reports = []
    with tempfile.TemporaryDirectory() as folder:
        return seconds(run), reports[0], os.path.getsize(reports[0].path)


def flop_counter(step):
    with FlopCounterMode(display=False):
        step()


def torch_profiler(step, steps=1):
    with torch.profiler.profile(record_shapes=True, profile_memory=True) as profiler:
        for _ in range(steps):
            step()
    profiler.key_averages()


def plain(step, steps):
    return statistics.median(seconds(step) for _ in range(steps))


class PassThrough(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))

    @classmethod
    def _should_skip_dynamo(cls):
        return False


def empty_mode(step):
    with PassThrough():
        step()


class Counts(PassThrough):
    """What any counted step must do: count each op by its arguments' shapes, and hear when its results are freed."""

    def __init__(self):
        super().__init__()
        self.counts, self.alive, self.freed = defaultdict(int), [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.counts[id(func), keys_of(args)] += 1
        result = func._op(*args, **(kwargs or {}))
        if type(result) is torch.Tensor and not func.is_view:
            self.alive.append(weakref.ref(result.untyped_storage(), self.freed.append))
        return result


def least_count(step):
    with Counts():
        empty_hooks(step)


def empty_hooks(step):
    with register_module_forward_pre_hook(lambda *_: None), register_module_forward_hook(lambda *_: None):
        step()


def record(device, steps=10_000, paced_s=40):
    """The record's share of a deep step: its calls in a tight loop, and its threads while steps keep a real pace."""
    workload = DEEP.but(device=device)
    model, step = workload.build()
    usual, batch = plain(step, 7), dict.fromkeys(("input_ids", "labels"), workload.tokens())
    loader = DataLoader([batch] * steps, batch_size=None, collate_fn=lambda batch: batch)

    def processor_seconds(context):
        began = time.thread_time()
        for each in loader:
            with context(each):
                pass
        return (time.thread_time() - began) / steps

    without = min(processor_seconds(nullcontext) for _ in range(5))
    options = {"steps": [10**9], "triggers": True, "strict": True}
    with tempfile.TemporaryDirectory() as folder, LayerProfiler(model, log_dir=folder, **options) as profiler:
        # The triggers do their work, but a change of pace starts no capture.
        profiler._monitor.request = lambda *_, **__: None
        calls = min(processor_seconds(profiler.step) for _ in range(5)) - without
        for _ in range(2):  # Only an older run is written at its lasting pace.
            before, paced = background_seconds(), round(paced_s / usual)
            for _ in range(paced):
                with profiler.step(batch):
                    time.sleep(usual)
            threads = (background_seconds() - before) / paced
    show("The record's calls in a step, with its loader and its batch", [calls * 1e6], " µs")
    show("The record's threads, for each step", [threads * 1e6], " µs")
    show(f"The record in a deep step of {usual * 1000:.0f} ms", [(calls + threads) / usual * 100], "%", at_most=0.05)


def deep(rounds, device):
    model, step = DEEP.but(device=device).build()
    found = defaultdict(list)
    for index in range(rounds + 1):
        if index == 1:  # The first round pays for imports.
            show("The first capture of a process, in extra plain steps, deep", found["whole"], "")
            found.clear()
        gc.collect()
        before = plain(step, 5)
        whole, report, size = capture(model, step)
        usual = (before + plain(step, 5)) / 2
        counted = capture(model, step, window=0)[0]
        counter = seconds(flop_counter, step)
        theirs = seconds(torch_profiler, step)
        for name, value in {
            "plain": usual * 1000,
            "mode": seconds(empty_mode, step) / counter,
            "least": seconds(least_count, step) / counter,
            "hooks": seconds(empty_hooks, step) / usual,
            "counter": counter / usual,
            "theirs": theirs / usual,
            "counted": counted / counter,
            "timed": (whole - counted) / 3 / theirs,
            "inside": report.step_us / 1e6 / usual,
            "whole": whole / usual - 4,
            "outlined": sum(report.context.outlined),
            "file": size / 1000,
        }.items():
            found[name].append(value)
    show(f"A plain step, deep ({report.totals()['ops']:,} ops)", found["plain"], " ms")
    show("FlopCounterMode, in plain steps", found["counter"])
    show("torch.profiler with shapes, memory and key_averages, in plain steps", found["theirs"])
    show("Counted step with its report, against FlopCounterMode", found["counted"], at_most=0.55)
    show("  Its floor: counts by shape and frees, with no owners and no report", found["least"])
    show("  A dispatch mode that does nothing", found["mode"])
    show("Mean timed step with its analysis, against torch.profiler", found["timed"], at_most=0.05)
    show("Mean slow-down inside the timed steps", found["inside"], at_most=1.2)
    show("  Its floor: module hooks that do nothing", found["hooks"])
    show("A whole default capture, in extra plain steps, deep", found["whole"], "", at_most=10)
    show("Timed steps that recorded no ops", found["outlined"], "")
    show("Report file", found["file"], " KB", at_most=250, aim=100)


def mid(rounds, device):
    model, step = MID.but(device=device).build()
    capture(model, step)
    extra, plains = [], [plain(step, 3)]
    for _ in range(rounds):
        whole = capture(model, step)[0]
        plains.append(plain(step, 3))
        extra.append(whole / statistics.fmean(plains[-2:]) - 4)
    show("A plain step, mid", [each * 1000 for each in plains], " ms")
    show("A whole default capture, in extra plain steps, mid", extra, "", at_most=0.25)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--device", default="cpu", help="cpu, cuda, or sim for the tests' simulated accelerator")
    arguments = parser.parse_args()
    if arguments.device == "sim":
        from tests.accelerator import simulated

        simulated.register()
        simulated.configure(flops_per_s=1e11)  # Near the pace of the CPU that computes its values.
    logging.getLogger("trainer_plugins").setLevel(logging.WARNING)
    if arguments.device != "cpu":  # On a CPU, `peer` measures it between real steps.
        record(arguments.device)
    deep(arguments.rounds, arguments.device)
    mid(arguments.rounds, arguments.device)
