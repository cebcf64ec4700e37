"""Starts and stops torch's native profiler, through private APIs.

torch writes a scope's end time into the recording that saw it begin, and frees that recording when it stops. A scope
that is still open then, and ends while any later recording runs, writes into freed memory. So no recording of ours
sees `USER_SCOPE`, the kind that `record_function` and collectives open and that can stay open for any time. The other
kinds end with the call that opened them, and a recording that must end in the middle of a step is `set_aside`.
"""

import ctypes
import gc
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import torch.autograd.profiler as autograd_profiler

_C: Any = torch._C
_PROFILER = _C._profiler
_SCOPES = _PROFILER.RecordScope
_ERRORS_ONLY = 2

Marker: Callable[[str], Any] = _PROFILER._RecordFunctionFast
TensorMetadata: type = _PROFILER._TensorMetadata
HOST: Any = _C._autograd.DeviceType.CPU
KINETO_EVENT: Any = _PROFILER._EventType.Kineto
NODE_SCOPE = int(_SCOPES.BACKWARD_FUNCTION)
record_ops: Callable[[bool], None] = _C._autograd._enable_record_function
is_recording: Callable[[], bool] = _C._autograd._profiler_enabled


def open_marker(name: str) -> object:
    """Open a scope, which ends when the result is let go."""
    marker = Marker(name)
    marker.__enter__()
    return marker


@contextmanager
def environment(**defaults: str) -> Iterator[None]:
    """Kineto takes its settings from the environment. The user's own are left as they are."""
    missing = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(missing)
    try:
        yield
    finally:
        for name in missing:
            os.environ.pop(name, None)


def start_profiler(
    device: torch.device,
    *,
    ops: bool = False,
    shapes: bool = False,
    memory: bool = False,
    all_threads: bool = False,
    new_trace: bool = True,
) -> None:
    """Without `ops`, only autograd nodes are recorded. Without `new_trace`, it takes over kineto's running one."""
    state, name = _PROFILER.ProfilerState.KINETO, device.type.upper()
    if device.type == _C._get_privateuse1_backend_name():
        # Only this state has torch load the device's own tracer.
        state, name = getattr(_PROFILER.ProfilerState, "KINETO_PRIVATEUSE1", state), "PrivateUse1"
    activities = {_PROFILER.ProfilerActivity.CPU, getattr(_PROFILER.ProfilerActivity, name, None)}
    activities &= _C._autograd._supported_activities()
    experimental = _PROFILER._ExperimentalConfig(profile_all_threads=all_threads)
    config = _PROFILER.ProfilerConfig(state, shapes, memory, False, False, False, experimental)
    scopes = {_SCOPES.BACKWARD_FUNCTION, *((_SCOPES.FUNCTION, _SCOPES.TORCHSCRIPT_FUNCTION) if ops else ())}
    with environment(KINETO_LOG_LEVEL="6"):
        if new_trace:
            _C._autograd._prepare_profiler(config, activities)
        _C._autograd._enable_profiler(config, activities, scopes)
    autograd_profiler._run_on_profiler_start()


def stop_profiler() -> Any:
    autograd_profiler._run_on_profiler_stop()
    return _C._autograd._disable_profiler()


def drop_profiler() -> None:
    """Take this thread's recording off, with no result and no call into kineto or a device's driver."""
    _C._autograd._disable_profiler_legacy(_C._autograd._ProfilerDisableOptions(True, False))


def announce_stop() -> None:
    autograd_profiler._run_on_profiler_stop()


def is_announced() -> bool:
    """False once any profiler has stopped, which also ends kineto's one trace."""
    return bool(autograd_profiler._is_profiler_enabled)


def stopped_by_itself() -> bool:
    """Whether kineto has stopped tracing the device because its buffers were full. Older versions do not say."""
    return bool(getattr(_C._autograd, "_is_kineto_stopped", bool)())


@cache
def _library(name: str) -> ctypes.CDLL | None:
    path = next(Path(torch.__file__).parent.glob(f"lib/lib{name}.*"), None)
    return None if path is None else ctypes.CDLL(str(path))


class _SharedPointer(ctypes.Structure):
    """A `std::shared_ptr`. The third word makes ctypes have it returned in memory, as C++ does."""

    _fields_ = (("words", ctypes.c_void_p * 3),)


class _ThreadState:
    """c10's `ThreadLocalDebugInfo`, which owns the thread's recording. Python has no other way to hold on to one."""

    def __init__(self) -> None:
        c10, prefix = _library("c10"), "_ZN3c1020ThreadLocalDebugInfo"
        self.share = getattr(c10, f"{prefix}7currentEv")
        self.share.restype = _SharedPointer
        self.take = getattr(c10, f"{prefix}22_forceCurrentDebugInfoESt10shared_ptrIS0_E")
        self.take.argtypes, self.take.restype = [ctypes.POINTER(_SharedPointer)], None
        self.clear_callbacks = getattr(_library("torch_cpu"), "_ZN2at25clearThreadLocalCallbacksEv")  # noqa: B009

    def release(self, shared: _SharedPointer) -> None:
        own = self.share()
        self.take(shared)
        self.take(own)


@cache
def _thread_state() -> _ThreadState | None:
    try:
        return _ThreadState()
    except AttributeError:  # These are the names in a Linux build.
        return None


def set_aside() -> Callable[[], None]:
    """Take this thread's recording off without freeing it. Call the result once no scope that it saw is open."""
    state = _thread_state()
    release = (lambda: None) if state is None else partial(state.release, state.share())
    drop_profiler()
    return release


def end_tracing(device: torch.device) -> None:
    """Kineto goes on tracing for a recording that was taken off, and torch 2.9 then refuses to begin another.

    Before torch 2.14, this crashes the process if kineto is not tracing.
    """
    with warnings_off():
        start_profiler(device, new_trace=False)
        stop_profiler()


def hide_in_backward() -> None:
    """Take the recording off for the running autograd node. The engine keeps it alive, and puts it back afterwards."""
    if (state := _thread_state()) is not None:
        state.take(_SharedPointer())
        state.clear_callbacks()


@contextmanager
def warnings_off() -> Iterator[None]:
    """The CPU allocator warns of each free that it cannot size. A capture follows those blocks by other means."""
    library = _library("c10")
    level = ctypes.c_int() if library is None else ctypes.c_int.in_dll(library, "FLAGS_caffe2_log_level")
    before, level.value = level.value, max(level.value, _ERRORS_ONLY)
    try:
        yield
    finally:
        level.value = before


def another_profiler_is_active() -> bool:
    if is_recording() or autograd_profiler._is_profiler_enabled:
        return True
    if torch.profiler.profiler.PROFILER_STEP_NAME not in autograd_profiler.KinetoStepTracker._step_dict:
        return False
    # In its wait and warm-up steps a scheduled profiler shows nowhere but in its own object.
    return any(_is_scheduled(each) for each in gc.get_referrers(torch.profiler.profile))


def _is_scheduled(profiler: Any) -> bool:
    if type(profiler) is not torch.profiler.profile or profiler.step_rec_fn is None:
        return False
    idle = torch.profiler.ProfilerAction.NONE
    if profiler.current_action is not idle:
        return profiler.profiler is not None and profiler.profiler.kineto_results is None
    return any(profiler.schedule(profiler.step_num + ahead) is not idle for ahead in range(1, 8))
