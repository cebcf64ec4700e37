"""The callbacks under the real trainers: a capture beside Lightning's PyTorchProfiler, and the steps between."""

import logging
import statistics
import tempfile
import time
import warnings
from collections import defaultdict

import lightning.pytorch as pl
import torch
import transformers
from lightning.pytorch.profilers import PyTorchProfiler

from benchmarks.workloads import DEEP, seconds, show
from trainer_callbacks import huggingface, lightning

ROUNDS, STEPS = 3, 12


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.llama = DEEP.model()

    def training_step(self, tokens):
        return self.llama(input_ids=tokens, labels=tokens).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def fit(folder, **how):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
    trainer = pl.Trainer(max_steps=STEPS, accelerator="cpu", default_root_dir=folder, **quiet, **how)
    batches = torch.utils.data.DataLoader([DEEP.tokens() for _ in range(STEPS)], batch_size=None)
    return seconds(trainer.fit, Module(), batches)


def train(folder, callback):
    arguments = transformers.TrainingArguments(
        folder, max_steps=STEPS, per_device_train_batch_size=2, use_cpu=True, save_strategy="no", disable_tqdm=True
    )
    rows = [{"input_ids": row, "labels": row} for _ in range(STEPS) for row in DEEP.tokens()]
    trainer = transformers.Trainer(DEEP.model(), arguments, train_dataset=rows, callbacks=[callback])
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()


def timed_hooks(callback):
    """Time each hook that the callback's class defines. Returns the lists that their times go to."""
    times = defaultdict(list)

    def timed(name, hook):
        def call(*args, **kwargs):
            start = time.perf_counter()
            hook(*args, **kwargs)
            times[name].append(time.perf_counter() - start)

        return call

    for name in vars(type(callback)):
        if name.startswith("on_"):
            setattr(callback, name, timed(name, getattr(callback, name)))
    return times


def per_step(times):
    return sum(statistics.median(each) for each in times.values() if len(each) >= STEPS)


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
        for name, run, module in (
            ("Lightning", lambda callback: fit(folder, callbacks=[callback]), lightning),
            ("the Hugging Face Trainer", lambda callback: train(folder, callback), huggingface),
        ):
            callback = module.LayerProfilerCallback(steps=[1000])
            times = timed_hooks(callback)
            run(callback)
            show(f"Our hooks in a step between captures, {name}", [per_step(times) / step * 100], "%", at_most=0.1)


if __name__ == "__main__":
    main()
