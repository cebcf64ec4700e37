"""Plants each problem that a CPU can have, follows the finding's advice, and prints the real saving beside its claim.

Real times are medians of steps with no profiler, the two versions taking turns. The tests run the same workloads.
"""

import contextlib
import itertools
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset

from trainer_plugins import LayerProfiler, Report, load_reports, profile
from trainer_plugins.report import units

Run = tuple[nn.Module, Callable[[], None]]
Workload = Callable[[bool], Run]
"""Takes whether the advice was followed."""

ROUNDS = 9
DELAY_S = 0.08
MICRO_BATCHES = 4


def trainer(model: nn.Module, loss: Callable[[], torch.Tensor], *, fused: bool = True) -> Run:
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)

    def step() -> None:
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    return model, step


def mlp(width: int, depth: int) -> nn.Sequential:
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(depth)))


class SlowDisk(Dataset):
    def __len__(self) -> int:
        return 10_000

    def __getitem__(self, index: int) -> torch.Tensor:
        time.sleep(0.02)
        return torch.ones(512, 512)


def input_bound(cured: bool) -> Run:
    model = mlp(512, 4)
    workers = {"num_workers": 2, "persistent_workers": True} if cured else {}
    batches = iter(DataLoader(SlowDisk(), batch_size=2, **workers))
    return trainer(model, lambda: model(next(batches)).mean())


def language_model(family: str, *, length: int, batch: int, layers: int = 4, width: int = 128, **settings) -> tuple:
    import transformers

    sizes = {"vocab_size": 1000, "hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": 4}
    sizes |= {"max_position_embeddings": length, "bos_token_id": 0, "eos_token_id": 0}
    if family == "llama":
        sizes |= {"intermediate_size": 3 * width}
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **sizes), **settings
    )
    tokens = torch.randint(1000, (batch, length))
    return model.train(), lambda: model(input_ids=tokens, labels=tokens).loss


def vision_model(*, batch: int, layers: int, width: int) -> tuple:
    import transformers

    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
    config = transformers.ViTConfig(image_size=64, patch_size=8, num_attention_heads=4, **sizes)
    model, images = transformers.ViTForImageClassification(config), torch.randn(batch, 3, 64, 64)
    return model.train(), lambda: model(pixel_values=images, labels=torch.zeros(batch, dtype=torch.long)).loss


def unfused_attention(cured: bool) -> Run:
    implementation = "sdpa" if cured else "eager"
    return trainer(*language_model("llama", length=1024, batch=1, layers=2, attn_implementation=implementation))


def slow_optimizer(cured: bool) -> Run:
    model, batch = mlp(64, 150), torch.randn(4, 64)
    return trainer(model, lambda: model(batch).mean(), fused=cured)


def checkpointing(family: str, on: bool, *, batch: int = 8, layers: int = 8, width: int = 256) -> Run:
    if family == "vit":
        model, loss = vision_model(batch=2 * batch, layers=layers, width=width)
    else:
        model, loss = language_model(family, length=128, batch=batch, layers=layers, width=width)
        model.config.use_cache = False
    if on:
        getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    return trainer(model, loss)


class Late(nn.Linear):
    delay_s = 0.0

    def forward(self, batch: torch.Tensor) -> torch.Tensor:
        time.sleep(self.delay_s)
        return super().forward(batch)


def straggler(cured: bool) -> Run:
    model, batch = mlp(256, 4), torch.randn(64, 256)
    model[2] = Late(256, 256)
    model[2].delay_s = 0.0 if cured else DELAY_S * dist.get_rank()
    wrapped = DistributedDataParallel(model)
    return trainer(wrapped, lambda: wrapped(batch).mean())


def redundant_allreduce(cured: bool) -> Run:
    model, batch = DistributedDataParallel(mlp(512, 4)), torch.randn(8, 512)

    def last_loss() -> torch.Tensor:
        for _ in range(MICRO_BATCHES - 1):
            with model.no_sync() if cured else contextlib.nullcontext():
                model(batch).mean().backward()
        return model(batch).mean()

    return trainer(model, last_loss)


def real_times_us(
    steps: list[Callable[[], None]], rounds: int, clock: Callable[[], float] = time.perf_counter
) -> list[float]:
    """Each round has three steps, which is once through the batches of a workload that has several."""
    times: list[list[float]] = [[] for _ in steps]
    for _, (index, step) in itertools.product(range(rounds), enumerate(steps)):
        start = clock()
        for _ in range(3):
            step()
        times[index].append((clock() - start) / 3 * 1e6)
    return [statistics.median(column) for column in times]


def _rank(rank: int, folder: str, rounds: int) -> None:
    torch.set_num_threads(1)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    for workload in (straggler, redundant_allreduce):
        runs = [workload(False), workload(True)]
        for name, (model, step) in zip(("planted", "cured"), runs, strict=True):
            log_dir = f"{folder}/{workload.__name__}/{name}"
            with LayerProfiler(model, steps=[1], log_dir=log_dir, strict=True) as profiler:
                for _ in range(5):
                    with profiler.step():
                        step()
            dist.barrier()
        times = real_times_us([step for _, step in runs], rounds) if rounds else []
        if rank == 0:
            Path(folder, f"{workload.__name__}.times").write_text(json.dumps(times))
    dist.destroy_process_group()


def on_two_ranks(folder: str, rounds: int) -> dict[str, tuple[Report, Report, list[float]]]:
    """For each kind that needs ranks: the planted report, the cured one, and their real step times."""
    mp.spawn(_rank, (folder, rounds), nprocs=2)
    return {
        kind: (
            load_reports(f"{folder}/{kind}/planted")[0],
            load_reports(f"{folder}/{kind}/cured")[0],
            json.loads(Path(folder, f"{kind}.times").read_text()),
        )
        for kind in ("straggler", "redundant_allreduce")
    }


def on_one_rank(runs: list[Run]) -> tuple[Report, Report, list[float]]:
    before, after = (profile(*run, strict=True) for run in runs)
    return before, after, real_times_us([step for _, step in runs], ROUNDS)


def only(kind: str, report: Report, memory_budget: int | None = None) -> dict:
    (finding,) = (finding for finding in report.findings(memory_budget) if finding["kind"] == kind)
    return finding


def savings(kind: str, before: Report, after: Report, times: list[float]) -> list[str]:
    finding = only(kind, before)
    memory = (finding["saves_bytes"], finding["saves_bytes"] and before.peak_bytes - after.peak_bytes)
    time_cells = map(units.duration, (times[0], finding["saves_us"], times[0] - times[1]))
    remains = any(left["kind"] == kind for left in after.findings())
    return [f"`{kind}`", *time_cells, *map(units.size, memory), "still there" if remains else "gone"]


def trade(name: str, before: Report, after: Report, times: list[float], memory_budget: int) -> list[str]:
    finding = only("checkpointing", before, memory_budget)
    peaks = (before.peak_bytes, finding["predicted_peak_bytes"], after.peak_bytes)
    ratios = (finding["predicted_step_us"] / before.step_us, times[1] / times[0])
    return [name, *map(units.size, peaks), f"{peaks[2] / peaks[1] - 1:+.1%}", *(f"{ratio:.2f}×" for ratio in ratios)]


def print_table(headings: str, rows: list[list[str]]) -> None:
    columns = headings.split(", ")
    print("", *(f"| {' | '.join(row)} |" for row in (columns, ["---"] * len(columns), *rows)), sep="\n")


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    results = {
        workload.__name__: on_one_rank([workload(False), workload(True)])
        for workload in (input_bound, unfused_attention, slow_optimizer)
    }
    with tempfile.TemporaryDirectory() as folder:
        results |= on_two_ranks(folder, ROUNDS)
    trades = []
    for family in ("gpt2", "llama", "vit"):
        runs = [checkpointing(family, False), checkpointing(family, True)]
        plain, checkpointed = (profile(*run, strict=True) for run in runs)
        times = real_times_us([step for _, step in runs], 5)
        trades.append(trade(f"{family}, switched on", plain, checkpointed, times, plain.peak_bytes))
        trades.append(trade(f"{family}, switched off", checkpointed, plain, times[::-1], 2 * plain.peak_bytes))
    print_table(
        "Kind, Step, Time: at most, Time: real, Peak: at most, Peak: real, Afterwards",
        [savings(kind, *result) for kind, result in results.items()],
    )
    print_table("Checkpointing, Peak before, Predicted, Measured, Error, Step: predicted, Step: real", trades)


if __name__ == "__main__":
    main()
