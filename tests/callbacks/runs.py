"""One small seeded model with dropout, trained with AdamW by either trainer."""

from collections.abc import Callable
from pathlib import Path

import lightning.pytorch
import pytorch_lightning
import torch
import transformers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader, Dataset

from trainer_callbacks import huggingface
from trainer_callbacks import lightning as lightning_callback

BATCH, FEATURES, HIDDEN = 4, 8, 16
FIRST_FLOPS = 2 * BATCH * FEATURES * HIDDEN
"""Forward FLOPs of the layer `first` in one micro-batch."""
SECOND_FLOPS = 2 * BATCH * HIDDEN


class Rows(Dataset):
    def __init__(self, batches: int, on_row: Callable[[int], object] | None = None) -> None:
        self.rows = torch.randn(batches * BATCH, FEATURES, generator=torch.Generator().manual_seed(1))
        self.on_row = on_row

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        if self.on_row:
            self.on_row(index)
        return {"x": self.rows[index], "labels": self.rows[index].sum()}


class Plant(nn.Module):
    """Passes its input on. Its n-th call in training also runs `actions[n]`, and evaluation runs `aten.flip`."""

    def __init__(self, actions: dict[int, Callable[[], object]]) -> None:
        super().__init__()
        self.actions = actions
        self.calls = 0

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not self.training:
            return x.flip(0).flip(0)
        self.calls += 1
        if action := self.actions.get(self.calls - 1):
            action()
        return x


class Net(nn.Module):
    def __init__(self, actions: dict[int, Callable[[], object]] | None = None) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Linear(FEATURES, HIDDEN)
        self.plant = Plant(actions or {})
        self.dropout = nn.Dropout(0.3)
        self.second = nn.Linear(HIDDEN, 1)

    def forward(self, x: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        guess = self.second(self.dropout(self.plant(self.first(x)).tanh()))
        return {"loss": (guess.squeeze(1) - labels).square().mean()}


class _Steps:
    def training_step(self, batch, batch_idx):
        loss = self(**batch)["loss"]
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self(**batch)["loss"])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


class Module(_Steps, Net, lightning.pytorch.LightningModule):
    pass


class OldNameModule(_Steps, Net, pytorch_lightning.LightningModule):
    pass


def lightning_trainer(root: Path, callbacks, package=lightning.pytorch, **settings):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
    usual = {"accelerator": "cpu", "gradient_clip_val": 1.0, "log_every_n_steps": 1, "max_steps": 8}
    return package.Trainer(default_root_dir=root, callbacks=list(callbacks), **quiet | usual | settings)


def loader(batches: int = 40, on_row=None, **settings) -> DataLoader:
    return DataLoader(Rows(batches, on_row), batch_size=BATCH, **{"shuffle": True} | settings)


def training_arguments(root: Path, kind=transformers.TrainingArguments, **settings):
    usual = {
        "max_steps": 8,
        "per_device_train_batch_size": BATCH,
        "learning_rate": 0.01,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "tensorboard",
        "disable_tqdm": True,
        "use_cpu": True,
    }
    return kind(output_dir=str(root), **usual | settings)


def huggingface_trainer(root: Path, callbacks, model=None, rows=None, **settings):
    arguments = training_arguments(root, **settings)
    rows = Rows(40) if rows is None else rows
    return transformers.Trainer(
        model or Net(), arguments, train_dataset=rows, eval_dataset=Rows(2), callbacks=callbacks
    )


class Lightning:
    """`train` has one meaning for all hosts, and returns the weights."""

    callback = lightning_callback.LayerProfilerCallback
    package, module = lightning.pytorch, Module

    def train(self, root, callbacks, *, steps=8, accumulate=1, batches=40, actions=None, on_row=None):
        model = self.module(actions)
        trainer = lightning_trainer(root, callbacks, self.package, max_steps=steps, accumulate_grad_batches=accumulate)
        trainer.fit(model, loader(batches, on_row))
        return model.state_dict()


class PytorchLightning(Lightning):
    package, module = pytorch_lightning, OldNameModule


class HuggingFace:
    callback = huggingface.LayerProfilerCallback

    def train(self, root, callbacks, *, steps=8, accumulate=1, batches=40, actions=None, on_row=None):
        model, rows = Net(actions), Rows(batches, on_row)
        settings = {"max_steps": steps, "gradient_accumulation_steps": accumulate}
        self.trainer(root, list(callbacks), model, rows, **settings).train()
        return model.state_dict()

    def trainer(self, *arguments, **settings):
        return huggingface_trainer(*arguments, **settings)


class HuggingFaceAddCallback(HuggingFace):
    def trainer(self, root, callbacks, *arguments, **settings):
        trainer = huggingface_trainer(root, [], *arguments, **settings)
        for callback in callbacks:
            trainer.add_callback(callback)
        return trainer


BOTH = [Lightning(), HuggingFace()]
ALL = [*BOTH, PytorchLightning(), HuggingFaceAddCallback()]


def name_of(host) -> str:
    return type(host).__name__


def cell(report, layer: str, phase: str = "forward") -> dict:
    return next(row for row in report.layers() if (row["layer"], row["phase"]) == (layer, phase))


def counted(report, op: str) -> float:
    return sum(row["count"] for row in report.ops() if row["op"].startswith(f"{op}."))


def timed(report, op: str) -> float:
    """Calls of an op in the whole window."""
    return round(report.timed_steps * sum(row["count"] for row in report.timings() if row["op"] == op), 6)


def same_bits(one: dict, other: dict) -> bool:
    return one.keys() == other.keys() and all(torch.equal(one[name], other[name]) for name in one)


def scalar_steps(run: Path) -> dict[str, list[int]]:
    """The steps of each scalar tag in one run, as TensorBoard reads them."""
    events = EventAccumulator(str(run)).Reload()
    return {tag: [event.step for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def our_steps(run: Path) -> set[tuple[int, ...]]:
    return {tuple(steps) for tag, steps in scalar_steps(run).items() if tag.startswith("layers/")}


def run_of(report) -> Path:
    return Path(report.path).parents[2]
