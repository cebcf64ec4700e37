"""Lightning, the Hugging Face Trainer and Accelerate under torchrun, each with and without the profiler."""

import os
from contextlib import nullcontext

import torch
from accelerate import Accelerator
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments

from tests.distributed.jobs import lit, models
from tests.distributed.launch import Recorder
from trainer_callbacks.huggingface import LayerProfilerCallback
from trainer_plugins import LayerProfiler

rank = int(os.environ["RANK"])


class WithLoss(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = models.Net()
        self.net.blocks["1"].act.slow_in = "forward" if rank else None

    def forward(self, x):
        return {"loss": self.net(x).square().mean()}


def hugging_face(name, profiled):
    arguments = TrainingArguments(
        name,
        use_cpu=True,
        max_steps=6,
        per_device_train_batch_size=models.BATCH,
        report_to=["tensorboard"],
        save_strategy="no",
        disable_tqdm=True,
    )
    model, recorder = WithLoss(), Recorder(rank)
    callbacks = [LayerProfilerCallback(steps=[2], strict=True, keep_ranks=True)] if profiled else []
    Trainer(model, arguments, train_dataset=[{"x": x} for x in models.samples()], callbacks=callbacks).train()
    recorder.save(name, weights=models.weights(model))


def accelerate(name, profiled):
    accelerator, model, recorder = Accelerator(cpu=True), WithLoss(), Recorder(rank)
    loader = DataLoader(models.samples(), batch_size=models.BATCH)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
    profiler = LayerProfiler(model, steps=[2], log_dir=name, strict=True, keep_ranks=True) if profiled else None
    with profiler or nullcontext():
        for x in loader:
            with profiler.step() if profiler else nullcontext():
                accelerator.backward(model(x)["loss"])
                optimizer.step()
                optimizer.zero_grad()
    recorder.save(name, weights=models.weights(model))


for suffix, profiled in (("", True), ("-unprofiled", False)):
    lit.fit(f"ddp{suffix}", "ddp", profiled)
    lit.fit(f"model_parallel{suffix}", ModelParallelStrategy(2, 1, process_group_backend="gloo"), profiled)
    hugging_face(f"trainer{suffix}", profiled)
    accelerate(f"accelerate{suffix}", profiled)
