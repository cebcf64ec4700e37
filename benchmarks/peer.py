"""The record beside traceml-ai, which also watches every step. It needs Linux and the `bench` extra.

Their steps take turns with plain ones in one process, by processor time, and their patches of torch are in place only
for those turns. Ours adds no code inside a step, so the time around it is measured. Their aggregator is a process of
its own on a free local port, and is counted apart.
"""

import argparse
import logging
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager, nullcontext
from unittest import mock

import psutil
import torch
import traceml_ai
from torch.utils.data import DataLoader

from benchmarks.workloads import DEEP, background_seconds, processor_seconds, show
from trainer_plugins import LayerProfiler
from trainer_plugins.monitor.alarm import Alarm

HOST = "127.0.0.1"
# As long as the record waits between two writes.
PACED_S = 20
LEAST_ROUNDS = 40
PATCHED = (
    (torch.nn.Module, "__call__"),
    (torch.Tensor, "to"),
    (torch.Tensor, "backward"),
    (torch.autograd, "backward"),
)


@contextmanager
def aggregator(folder):
    with socket.create_server((HOST, 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-c", "from traceml_ai.launcher.cli import main; main()", "serve", "--logs-dir", folder]
    command += ["--aggregator-host", HOST, "--aggregator-bind-host", HOST, "--aggregator-port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
        try:
            yield port, psutil.Process(server.pid)
        finally:
            server.kill()


def start_theirs(folder, port):
    """Returns a context manager that puts their patches in place."""
    originals = [getattr(*place) for place in PATCHED]
    how = {
        "aggregator_host": HOST,
        "aggregator_port": port,
        "connect_timeout_sec": 120,
        "on_missing_aggregator": "raise",
    }
    traceml_ai.init(mode="auto", logs_dir=folder, **how)
    patches = [getattr(*place) for place in PATCHED]
    for place, original, patch in zip(PATCHED, originals, patches, strict=True):
        assert patch is not original, f"traceml-ai no longer patches {place}"
        setattr(*place, original)

    @contextmanager
    def patched():
        with ExitStack() as stack:
            for place, patch in zip(PATCHED, patches, strict=True):
                stack.enter_context(mock.patch.object(*place, patch))
            yield

    return patched


class LeastRecord:
    """What any record must do in a step: read the clock, memory and shapes. With a look it also puts off an alarm."""

    def __init__(self, memory, alarm=None):
        self.rows, self.memory, self.alarm = [], memory.fileno(), alarm

    def __call__(self, batch):
        self.shapes = [each.shape for each in batch.values()]
        return self

    def __enter__(self):
        self.began = time.perf_counter_ns()

    def __exit__(self, *_):
        self.rows.append((time.perf_counter_ns() - self.began, os.pread(self.memory, 128, 0), self.shapes))
        if self.alarm is not None:
            self.alarm.set(10**9)


def main(rounds):
    model, step = DEEP.build()
    batch = dict.fromkeys(("input_ids", "labels"), DEEP.tokens())

    def turn(context):
        """The processor time of a step with its fetch, and the part of that which lies outside the step's own code."""
        began = time.thread_time()
        with context(next(batches)):
            inside = processor_seconds(step)
        whole = time.thread_time() - began
        return whole, whole - inside

    def paced(context):
        """The other threads' time for each step, while steps that only sleep keep the real pace."""
        before = background_seconds()
        for _ in range(count := round(PACED_S / usual)):
            with context(batch):
                time.sleep(usual)
        return (background_seconds() - before) / count

    with tempfile.TemporaryDirectory() as folder, aggregator(folder) as (port, server):
        batches = iter(
            DataLoader([batch] * (3 * rounds + 3 + 3 * LEAST_ROUNDS), batch_size=None, collate_fn=lambda batch: batch)
        )
        usual = min(turn(nullcontext)[0] for _ in range(3))
        with open("/proc/self/statm", "rb") as memory, closing(Alarm()) as alarm:
            alarm.use_kernel_timer()
            contexts = nullcontext, LeastRecord(memory), LeastRecord(memory, alarm)
            turns = [[turn(context) for context in contexts] for _ in range(LEAST_ROUNDS)]
            least = [statistics.median((each[i][1] - each[0][1]) / each[0][0] for each in turns) for i in (1, 2)]
        with LayerProfiler(model, log_dir=folder, steps=[10**9], triggers=True, strict=True) as profiler:
            profiler._monitor.request = lambda *_, **__: None
            ours = [turn(profiler.step)[1] for _ in range(rounds)]
            paced(profiler.step)  # A young run is written more often, and its first curves load TensorBoard.
            our_threads = paced(profiler.step)

        patched, plain, theirs = start_theirs(folder, port), [], []
        for index in range(2 * rounds):
            if index % 4 in (0, 3):
                plain.append(turn(nullcontext))
            else:
                with patched():
                    theirs.append(turn(lambda _: traceml_ai.trace_step(model)))
        served = sum(server.cpu_times()[:2])
        their_threads = paced(lambda _: traceml_ai.trace_step(model))
        served = (sum(server.cpu_times()[:2]) - served) / PACED_S

    usual, loop = (statistics.median(column) for column in zip(*plain, strict=True))
    our_cost = statistics.median(ours) - loop + our_threads
    gaps = [other[0] - own[0] for own, other in zip(plain, theirs, strict=True)]
    their_cost = statistics.median(gaps) + their_threads
    low, _, high = statistics.quantiles(gaps)
    print(f"A plain step takes {usual * 1000:.0f} ms. Their share is good to {(high - low) / rounds**0.5 / usual:.2%}.")
    show("The record's calls in a step", [(our_cost - our_threads) * 1e6], " µs")
    show("The record's threads, as a share of one core", [our_threads / usual * 100], "%")
    show("The record between real steps, with its threads", [our_cost / usual * 100], "%", at_most=0.05)
    show("  Its floor: reading the clock, memory and shapes", [least[0] * 100], "%")
    show("  The same, and putting off an alarm", [least[1] * 100], "%")
    show("traceml-ai in the training process, with its threads", [their_cost / usual * 100], "%")
    show("Its aggregator, as a share of one core", [served * 100], "%")
    show("The record against traceml-ai without its aggregator", [our_cost / their_cost], at_most=0.1)
    show("  Its floor: those readings and the alarm, with nothing written", [least[1] * usual / their_cost])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=200)
    logging.getLogger("trainer_plugins").setLevel(logging.ERROR)
    torch.set_num_threads(1)  # Every other thread is then a profiler's.
    main(parser.parse_args().rounds)
