"""Detaches NVIDIA's tracer after a capture. While it is attached, every launch is slower."""

import gc
import os
import time

import torch

from trainer_plugins.capture import native

_PATIENCE_S = 2.0
_POLL_S = 0.002


def detach(device: torch.device) -> None:
    """Detach CUPTI and wait until it has gone, since a recording that starts before then gets no device events.

    Kineto does it when a recording stops, on a thread of its own, which ends during some later call into CUDA.
    """
    if not _can_detach(device):
        return
    native.start_profiler(device)
    with native.environment(TEARDOWN_CUPTI="1"):
        before = _threads()
        native.stop_profiler()
    detaching, deadline = _threads() - before, time.monotonic() + _PATIENCE_S
    while detaching & _threads() and time.monotonic() < deadline:
        torch.cuda.synchronize(device)
        time.sleep(_POLL_S)


def detaches_at_every_stop() -> bool:
    """The user can ask for that. A recording then cannot follow another at once."""
    return os.environ.get("TEARDOWN_CUPTI") == "1"


def _can_detach(device: torch.device) -> bool:
    if device.type != "cuda" or torch.version.hip or not os.path.isdir("/proc/self/task"):
        return False
    if "TEARDOWN_CUPTI" in os.environ or native.another_profiler_is_active():
        return False
    # Attaching again can crash CUDA graphs.
    return not any(isinstance(each, torch.cuda.CUDAGraph) for each in gc.get_referrers(torch.cuda.CUDAGraph))


def _threads() -> set[str]:
    return set(os.listdir("/proc/self/task"))
