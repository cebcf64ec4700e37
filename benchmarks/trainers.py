"""The callbacks under the real trainers: a capture beside Lightning's PyTorchProfiler, and the steps between."""

import logging
import tempfile
import time
import warnings
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from functools import wraps
from unittest import mock

import lightning.pytorch as pl
import numpy as np
import torch
import transformers
from lightning.pytorch.profilers import PyTorchProfiler
from torch.optim.optimizer import register_optimizer_step_post_hook

from benchmarks.workloads import DEEP, background_seconds, seconds, show
from trainer_callbacks import huggingface, lightning
from trainer_plugins.capture.patches import Patches

ROUNDS, STEPS, LONG_RUN = 2, 12, 400


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.llama = DEEP.model()

    def training_step(self, tokens):
        return self.llama(input_ids=tokens, labels=tokens).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def fit(folder, steps=STEPS, **how):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
    trainer = pl.Trainer(max_steps=steps, accelerator="cpu", default_root_dir=folder, **quiet, **how)
    batches = torch.utils.data.DataLoader([DEEP.tokens() for _ in range(steps)], batch_size=None)
    return seconds(trainer.fit, Module(), batches)


def train(folder, callback, steps):
    arguments = transformers.TrainingArguments(
        folder, max_steps=steps, per_device_train_batch_size=2, use_cpu=True, save_strategy="no", disable_tqdm=True
    )
    rows = [{"input_ids": row, "labels": row} for _ in range(steps) for row in DEEP.tokens()]
    trainer = transformers.Trainer(DEEP.model(), arguments, train_dataset=rows, callbacks=[callback])
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()


@contextmanager
def our_time():
    """Adds up the processor time in our hooks and wrappers, without the trainer's functions that those wrap."""
    total, inside = [0.0], [False]

    def timed(function, ours):
        @wraps(function)
        def call(*args, **kwargs):
            if inside[0] == ours:
                return function(*args, **kwargs)
            inside[0] = ours
            began = time.thread_time()
            try:
                return function(*args, **kwargs)
            finally:
                total[0] += (time.thread_time() - began) * (1 if ours else -1)
                inside[0] = not ours

        return call

    wrap = Patches.wrap
    with ExitStack() as stack:
        for kind in (lightning.LayerProfilerCallback, huggingface.LayerProfilerCallback):
            for name in filter(lambda name: name.startswith("on_"), list(vars(kind))):
                stack.enter_context(mock.patch.object(kind, name, timed(getattr(kind, name), True)))

        def timed_wrap(self, place, wrapper):
            wrap(self, place, lambda function: timed(wrapper(timed(function, False)), True))

        stack.enter_context(mock.patch.object(Patches, "wrap", timed_wrap))
        yield total


def record(name, run, module):
    """Our share of a step in a real run, where every call finds the processor's caches cold."""
    marks = []
    with our_time() as total:

        def mark(*_):
            marks.append((time.thread_time(), total[0], background_seconds()))

        hook = register_optimizer_step_post_hook(mark)
        run(callback := module.LayerProfilerCallback(steps=[10**9], triggers=True, strict=True))
        hook.remove()
    steps, calls, _ = np.diff(marks, axis=0).T
    # The second half of the run is written at the lasting pace.
    half = len(marks) // 2
    threads = (marks[-1][2] - marks[half][2]) / (len(marks) - 1 - half)
    spent = {row["activity"]: row["time_us"] for row in callback.run.time()}
    show(f"The record's calls in a step, {name}", [np.median(calls) * 1e6], " µs")
    show(f"The record's threads for each step, {name}", [threads * 1e6], " µs")
    show(f"The record in a step, {name}", [(np.median(calls) + threads) / np.median(steps) * 100], "%", at_most=0.1)
    show(f"Time that is `other`, {name}", [spent["other"] / sum(spent.values()) * 100], "%", at_most=2)


def main():
    warnings.simplefilter("ignore")
    for name in ("trainer_plugins", "lightning.pytorch", "lightning.pytorch.utilities.rank_zero"):
        logging.getLogger(name).setLevel(logging.ERROR)
    found = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        fit(folder, callbacks=[lightning.LayerProfilerCallback()])
        for _ in range(ROUNDS):
            plain = fit(folder)
            step = plain / STEPS
            ours = fit(folder, callbacks=[lightning.LayerProfilerCallback(strict=True)])
            theirs = fit(folder, profiler=PyTorchProfiler(folder, "profile", record_shapes=True, profile_memory=True))
            found["A default capture under Lightning, in extra plain steps"].append((ours - plain) / step)
            found["Lightning's PyTorchProfiler (3 steps, shapes, memory), the same"].append((theirs - plain) / step)
        for what, values in found.items():
            show(what, values, "")
        torch.set_num_threads(1)  # Every other thread is then the profiler's.
        record("Lightning", lambda callback: fit(folder, LONG_RUN, callbacks=[callback]), lightning)
        record("the Hugging Face Trainer", lambda callback: train(folder, callback, LONG_RUN), huggingface)


if __name__ == "__main__":
    main()
