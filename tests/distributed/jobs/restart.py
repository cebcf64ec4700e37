"""In its first attempt rank 1 is killed with its summary still in the store. torchrun then starts both ranks again."""

import os
import time
from pathlib import Path

import torch
import torch.distributed as dist

from tests.distributed.launch import Recorder
from trainer_plugins import LayerProfiler

attempt, rank = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), int(os.environ["RANK"])
launcher_store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)


def meet(name):
    Path(f"{name}.{rank}").touch()
    wait_until(Path(f"{name}.{1 - rank}").exists)


def capture(width):
    model = torch.nn.Linear(width, 1)
    profiler = LayerProfiler(model, steps=[0], window=0, log_dir="restart", strict=True)
    with profiler.step():
        model(torch.ones(1, width))
    return profiler


# gloo would read the first attempt's addresses from the store, so the process group must not connect until it is used.
os.environ["TORCH_GLOO_LAZY_INIT"] = "1"
dist.init_process_group("gloo")
recorder = Recorder(rank)
meet(f"initialised-{attempt}")
keys = launcher_store.num_keys()
meet(f"counted-{attempt}")
if attempt == 0:
    if rank == 1:
        capture(width=1000)
        wait_until(lambda: launcher_store.num_keys() > keys)
        time.sleep(1)
        Path("keys-left").write_text(str(launcher_store.num_keys() - keys))
        os._exit(1)
    time.sleep(120)
else:
    if rank == 1:
        wait_until(Path("submitted").exists)
        time.sleep(0.5)
    profiler = capture(width=4)
    Path("submitted").touch()
    profiler.close()
    meet("closed")
    recorder.save("restart", keys_removed=keys - launcher_store.num_keys())
