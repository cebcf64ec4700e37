"""Plants each kind of everyday waste, follows the finding's advice, and prints the real saving beside its claim.

Real times are medians of steps with no profiler, the two versions taking turns. Work on one CPU is timed by the
process's own clock, which other processes do not move. The tests run the same workloads, smaller. Name kinds as
arguments to run only those.
"""

import itertools
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from benchmarks.findings import Run, language_model, mlp, only, print_table, real_times_us, trainer
from trainer_plugins import LayerProfiler, Report, load_reports, profile
from trainer_plugins.report import units

Outcome = tuple[Report, Report, list[float]]
"""The planted report, the cured one, and their real step times."""

ROUNDS = 5


def padding(cured: bool, *, width: int = 128, lengths: tuple[int, ...] = (17, 33, 49)) -> Run:
    """A classifier's batches, padded to 128 tokens. Once cured, each holds rows of one length."""
    import transformers

    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=1000, **sizes))
    rows = 4 * len(lengths)
    mixed = torch.arange(128) < torch.tensor(lengths * 4)[:, None]
    masks = itertools.cycle([torch.ones(rows, length) for length in lengths] if cured else [mixed])

    def loss() -> torch.Tensor:
        mask = next(masks).long()
        return model(input_ids=7 * mask, attention_mask=mask, labels=torch.zeros(rows, dtype=torch.long)).loss

    return trainer(model.train(), loss)


def large_logits(cured: bool | str, *, tokens: int = 512, classes: int = 32_000, width: int = 64) -> Run:
    """`cured` may be "by hand", which is the advice for a torch that has no chunked loss."""
    model = nn.ModuleDict({"embed": nn.Embedding(classes, width), "body": mlp(width, 4)})
    model["head"] = head = nn.Linear(width, classes, bias=False)
    labels = torch.randint(classes, (tokens,))

    def summed(hidden: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(head(hidden), labels, reduction="sum")

    def loss() -> torch.Tensor:
        hidden = model["body"](model["embed"](labels))
        if not cured:
            return summed(hidden, labels) / tokens
        if cured == "by hand":
            parts = zip(hidden.chunk(8), labels.chunk(8), strict=True)
            return sum(checkpoint(summed, *part, use_reentrant=False) for part in parts) / tokens
        options = nn.LinearCrossEntropyOptions(batch_chunk_size=tokens // 8)
        return functional.linear_cross_entropy(hidden, head.weight, labels, options=options)

    return trainer(model, loss)


def unfused_chain(cured: bool, *, batch: int = 8, layers: int = 4, width: int = 96) -> Run:
    """The demo's model."""
    import transformers

    sizes = {"vocab_size": 256, "n_positions": 64, "n_embd": width, "n_layer": layers, "n_head": 4, "rotary_dim": 8}
    activation = "gelu_pytorch_tanh" if cured else "gelu_new"
    config = transformers.GPTJConfig(**sizes, activation_function=activation, bos_token_id=0, eos_token_id=0)
    model, tokens = transformers.GPTJForCausalLM(config), torch.randint(256, (batch, 64))
    model.loss_type = "ForCausalLM"
    return trainer(model.train(), lambda: model(input_ids=tokens, labels=tokens).loss)


def unused_gradients(cured: bool, *, width: int = 384, batch: int = 512) -> Run:
    student, teacher, inputs = mlp(width, 3), mlp(width, 9), torch.randn(batch, width)
    teacher.requires_grad_(not cured)
    return trainer(student, lambda: functional.mse_loss(student(inputs), teacher(inputs)))


def over_budget(micro_batch: int, *, samples: int = 16, width: int = 128) -> Run:
    model, _ = language_model("llama", length=128, batch=1, layers=2, width=width)
    tokens = torch.randint(1000, (samples, 128))

    def last_loss() -> torch.Tensor:
        *first, last = tokens.split(micro_batch)
        for part in first:
            model(input_ids=part, labels=part).loss.backward()
        return model(input_ids=last, labels=last).loss

    return trainer(model, last_loss)


def exposed_communication(cured: bool) -> Run:
    """Eight micro-batches, as eight steps or as one. The optimizer is SGD, so that its saving adds little."""
    model, batch = DistributedDataParallel(mlp(1024, 4)), torch.randn(4, 1024)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)

    def step() -> None:
        for _ in range(7 * cured):
            with model.no_sync():
                model(batch).mean().backward()
        model(batch).mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return model, step


class Dawdling(nn.Module):
    """Stands for a layer that works something out in Python at every call, until that is cached."""

    def __init__(self, seconds: float) -> None:
        super().__init__()
        self.seconds = seconds

    def forward(self, batch: torch.Tensor) -> torch.Tensor:
        time.sleep(self.seconds)
        return batch


def idle_device(cured: bool, device: torch.device | str, *, seconds: float = 0.1) -> Run:
    model = nn.Sequential(nn.Linear(256, 256), Dawdling(0 if cured else seconds), mlp(256, 2)).to(device)
    batch, optimizer = torch.randn(64, 256, device=device), torch.optim.SGD(model.parameters(), lr=0.001)

    def step() -> None:
        loss = model(batch).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()

    return model, step


def step_times(runs: list[Run], clock: Callable[[], float]) -> list[float]:
    return real_times_us([step for _, step in runs], ROUNDS, clock)


def _save(runs: list[Run], folder: str, after_each: Callable[[], object] = lambda: None) -> None:
    for name, (model, step) in zip(("planted", "cured"), runs, strict=True):
        with LayerProfiler(model, steps=[2], log_dir=f"{folder}/{name}", strict=True) as profiler:
            for _ in range(6):
                with profiler.step():
                    step()
        after_each()
    times = step_times(runs, time.perf_counter)
    Path(folder, f"{os.getpid()}.times").write_text(json.dumps(times))


def _on_rank(rank: int, folder: str) -> None:
    torch.set_num_threads(1)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    _save([exposed_communication(False), exposed_communication(True)], folder, dist.barrier)
    dist.destroy_process_group()


def _on_simulated_device(_: int, folder: str) -> None:
    from tests.accelerator import simulated

    simulated.register()
    _save([idle_device(cured, simulated.NAME) for cured in (False, True)], folder)


def in_processes(job: Callable[[int, str], None], processes: int) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(job, (folder,), nprocs=processes)
        times = json.loads(next(Path(folder).glob("*.times")).read_text())
        return load_reports(f"{folder}/planted")[0], load_reports(f"{folder}/cured")[0], times


def here(workload: Callable[..., Run], cure: object = True) -> Outcome:
    runs = [workload(False), workload(cure)]
    before, after = (profile(*run, strict=True) for run in runs)
    return before, after, step_times(runs, time.process_time)


def per_micro_batch() -> Outcome:
    before, after, (planted, cured) = in_processes(_on_rank, 2)
    return before, after, [planted, cured / 8]


def within_budget() -> Outcome:
    before = profile(*(planted := over_budget(16)), window=1, strict=True)
    change = only("over_budget", before, before.peak_bytes // 2)["change"]
    cured = over_budget(int(change.partition("micro-batches of ")[2].split()[0]))
    return before, profile(*cured, window=1, strict=True), step_times([planted, cured], time.process_time)


def row(kind: str, before: Report, after: Report, times: list[float]) -> list[str]:
    """For `over_budget` the budget is half the peak."""
    budget = before.peak_bytes // 2 if kind == "over_budget" else None
    finding = only(kind, before, budget)
    shares = (finding["saves_us"] and finding["saves_us"] / before.step_us, 1 - times[1] / times[0])
    sizes = (before.peak_bytes, finding["saves_bytes"], finding["saves_bytes"] and before.peak_bytes - after.peak_bytes)
    remains = any(left["kind"] == kind for left in after.findings(budget))
    return [f"`{kind}`", *map(units.percent, shares), *map(units.size, sizes), "still there" if remains else "gone"]


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    cases = {
        "padding": partial(here, padding),
        "large_logits": partial(here, large_logits, hasattr(nn, "LinearCrossEntropyOptions") or "by hand"),
        "unfused_chain": partial(here, unfused_chain),
        "unused_gradients": partial(here, unused_gradients),
        "exposed_communication": per_micro_batch,
        "idle_device": partial(in_processes, _on_simulated_device, 1),
        "over_budget": within_budget,
    }
    rows = [row(kind, *cases[kind]()) for kind in sys.argv[1:] or cases]
    print_table("Kind, Time: at most, Time: real, Peak, Peak: at most, Peak: real, Afterwards", rows)


if __name__ == "__main__":
    main()
