"""Every private torch API that a capture uses, so that a new torch version is checked in one place.

A torch that lacks one of these names fails when this module loads, which the profiler turns into a warning.
"""

import sys
import traceback
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from operator import attrgetter, methodcaller
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import torch.autograd.profiler as autograd_profiler
import torch.nn.modules.module as module_globals
import torch.utils.checkpoint as checkpointing
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data.dataloader import _BaseDataLoaderIter

__all__ = ["TorchDispatchMode"]

_C: Any = torch._C
Place = tuple[Any, str]
"""An object and the name of one of its attributes."""

# Autograd

next_sequence: Callable[[], int] = _C._autograd._get_sequence_nr
current_node: Callable[[], Any] = _C._current_autograd_node
current_graph_task: Callable[[], int] = _C._current_graph_task_id
AccumulateGrad: type = _C._functions.AccumulateGrad
NO_GRAPH_TASK = -1


node_sequence: Callable[[Any], int] = methodcaller("_sequence_nr")


# Before torch 2.10 a saved tensor can only be unpacked.
SHOWS_SAVED = hasattr(_C._autograd.SavedTensor, "data")


@cache
def _saved_names(kind: Any) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_") and SHOWS_SAVED]


def saved_tensors(node: Any) -> list[torch.Tensor]:
    """What a node still holds for backward. Nothing is unpacked, which could recompute a checkpoint or copy."""
    found = []
    kind: Any = type(node)
    for name in _saved_names(kind):
        with suppress(RuntimeError):  # Backward has freed them.
            slots = getattr(node, name)
            found += [slot.data for slot in (slots if isinstance(slots, tuple) else (slots,)) if slot is not None]
    return [each for each in found if issubclass(type(each), torch.Tensor)]


def graph_carrier(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor whose `grad_fn` can be read. A view's is made anew, or raises, once its base has been written to."""
    base = tensor._base
    return base if base is not None and not tensor.is_inference() and tensor._version else tensor


def in_backward() -> bool:
    """Whether the autograd engine is running this thread. It undoes any change to the thread's modes or profiler."""
    return current_graph_task() != NO_GRAPH_TASK


def in_op() -> bool:
    """Whether this is Python that an op, a custom function or a backward pass has called."""
    files = (torch.autograd.function.__file__, torch._ops.__file__)
    return in_backward() or any(frame.f_code.co_filename in files for frame, _ in traceback.walk_stack(None))


# Functions that a capture wraps while it is open

BACKWARD_ENTRY: Place = (torch.autograd, "_engine_run_backward")
FETCH: Place = (_BaseDataLoaderIter, "__next__")
CHECKPOINT_FRAME: Place = (checkpointing._CheckpointFrame, "__init__")
REENTRANT_CHECKPOINT: Place = (checkpointing.CheckpointFunction, "forward")
GLOBAL_HOOK_CHECK: Place = (module_globals, "_has_any_global_hook")
PROFILER_STARTS: tuple[Place, ...] = ((autograd_profiler, "_prepare_profiler"), (autograd_profiler, "_enable_profiler"))
SWAP: Place = (_C, "_swap_tensor_impl")
# The ops behind `record_function`. Its own methods are looked up before a `with` block begins.
LABEL_ENTRY: Any = torch.ops.profiler._record_function_enter_new
LABEL_EXITS: tuple[Any, ...] = (
    torch.ops.profiler._record_function_exit._RecordFunction,
    torch.ops.profiler._record_function_exit,
)
StopRecomputation: type[Exception] = checkpointing._StopRecomputationError


def clipping_places() -> list[Place]:
    """The cells that hold the bodies of the clipping functions. Wrapping these reaches callers who imported them."""
    names = ("clip_grad_norm_", "clip_grad_value_", "get_total_norm", "clip_grads_with_norm_")
    closures: list[Any] = [getattr(getattr(torch.nn.utils, name, None), "__closure__", None) for name in names]
    return [(cells[0], "cell_contents") for cells in closures if cells and len(cells) == 1]


def host_backend() -> str | None:
    """The name of the job's backend, if it runs collectives on the host."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return None
    backends = torch.distributed.get_backend_config()
    return next((name for name in ("gloo", "mpi", "ucc") if name in backends), None)


def wait_places() -> tuple[Place, Place]:
    """Where Python waits for one collective, and where DDP sends its buffers and waits for them."""
    return (_C._distributed_c10d.Work, "wait"), (torch.distributed, "_broadcast_coalesced")


def awaited_collective(work: Any) -> str:
    return str(_C._distributed_c10d.OpType(work._get_op_type()).name) if hasattr(work, "_get_op_type") else ""


def overflow_flags(scaler: Any) -> list[torch.Tensor]:
    """A gradient scaler's flags for this step, which are non-zero if it skips the update."""
    states = getattr(scaler, "_per_optimizer_states", {}).values()
    return [flag for state in states for flag in state["found_inf_per_device"].values()]


# Global hooks

_HOOK_KEY = -0x1A7E5
_HOOK_TABLES = ("_global_forward_pre_hooks", "_global_forward_hooks", "_global_forward_hooks_always_called")


class _WithoutOurHook:
    """One of torch's tables of global hooks, as an attribute of its Python module.

    `Module.__call__` reads the tables as globals, and Dynamo's guards read them as attributes. A guard that saw our
    hook would compile its function again at every call of the capture.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._others: OrderedDict[int, Any] = OrderedDict()

    def __get__(self, module: object, kind: object = None) -> Any:
        others = [item for item in vars(module_globals)[self._name].items() if item[0] != _HOOK_KEY]
        if others != list(self._others.items()):
            self._others = OrderedDict(others)
        return self._others

    def __set__(self, module: object, table: object) -> None:
        vars(module_globals)[self._name] = table


_HidingHooks: Any = type("module", (ModuleType,), {name: _WithoutOurHook(name) for name in _HOOK_TABLES})


def add_module_hooks(before: Callable[..., None], after: Callable[..., None]) -> None:
    if type(module_globals) is ModuleType:
        module_globals.__class__ = _HidingHooks
    for name, entry in zip(_HOOK_TABLES, (before, after, True), strict=True):
        vars(module_globals)[name][_HOOK_KEY] = entry


def remove_module_hooks() -> None:
    for name in _HOOK_TABLES:
        vars(module_globals)[name].pop(_HOOK_KEY, None)
    if type(module_globals) is _HidingHooks:
        module_globals.__class__ = ModuleType


def add_optimizer_hooks(before: Callable[..., Any], after: Callable[..., None]) -> None:
    """An entry in torch's tables would recompile a compiled optimizer. Dynamo does not guard on their `values`."""
    for table, hook in ((_global_optimizer_pre_hooks, before), (_global_optimizer_post_hooks, after)):
        vars(table)["values"] = partial(_values_and, table, hook)


def _values_and(table: Any, hook: Callable[..., Any]) -> list[Callable[..., Any]]:
    return [*type(table).values(table), hook]


def remove_optimizer_hooks() -> None:
    for table in (_global_optimizer_pre_hooks, _global_optimizer_post_hooks):
        vars(table).pop("values", None)


def has_others_global_hooks() -> bool:
    kinds = ("backward_pre_hooks", "backward_hooks", "forward_pre_hooks", "forward_hooks")
    return any(key != _HOOK_KEY for kind in kinds for key in getattr(module_globals, f"_global_{kind}"))


MODULE_CALL: Callable[..., Any] = torch.nn.Module._call_impl


def call_arguments() -> tuple[tuple[Any, ...], dict[Any, Any]]:
    """The arguments of the module whose hook is running. A global hook is not handed those given by keyword."""
    frame = sys._getframe(1)
    while frame.f_globals is not vars(module_globals) and frame.f_back is not None:
        frame = frame.f_back
    return frame.f_locals["args"], frame.f_locals["kwargs"]


def is_compiled(module: torch.nn.Module) -> bool:
    return module.__dict__.get("_compiled_call_impl") is not None or "_orig_mod" in module._modules


# Dynamo

AOT_RUNTIME_FILE = str(Path("_aot_autograd", "runtime_wrappers.py"))


def hide_from_dynamo(function: Callable[..., Any], *, callees_too: bool) -> None:
    """Keep Dynamo from compiling a function as a frame of its own. `torch.compiler.disable` would break graphs."""
    frames = _C._dynamo.eval_frame
    callees = frames._FrameAction.SKIP if callees_too else frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(frames._FrameAction.SKIP, callees))


CALLED_BY_GUARDS: tuple[Callable[..., Any], ...] = (_values_and, _WithoutOurHook.__get__)


def watch_compiles(started: Callable[[Any], None], ended: Callable[[Any], None]) -> Callable[[], None]:
    """Call back around each compile, and return a function that stops it. Without Dynamo nothing is compiled yet."""
    if "torch._dynamo" not in sys.modules:
        return lambda: None
    handler = sys.modules["torch._dynamo"].callback_handler
    handler.register_start_callback(started)
    handler.register_end_callback(ended)

    def stop() -> None:
        for callbacks, callback in ((handler.start_callbacks, started), (handler.end_callbacks, ended)):
            if callback in callbacks:
                callbacks.remove(callback)

    return stop


def has_compiled() -> bool:
    """Whether Dynamo has compiled any function in this process."""
    return bool(getattr(sys.modules.get("torch._dynamo.convert_frame"), "FRAME_COUNTER", 0))


def frame_switch_if_guards_see_modes() -> Place | None:
    """Where Dynamo turns its evaluation of frames on and off, if any dispatch mode fails this torch's guards."""
    ignores_modes = hasattr(_C._dynamo.guards, "set_is_in_mode_without_ignore_compile_internals")
    frames = sys.modules.get("torch._dynamo.eval_frame")
    return None if ignores_modes or frames is None else (frames, "_maybe_set_eval_frame")


# Dispatch

_KEYS = _C.DispatchKey
_AUTOCAST_KEYS = (_KEYS.AutocastCPU, _KEYS.AutocastCUDA)
_FAKE = _C._TorchDispatchModeKey.FAKE


# torch calls this on its way into a mode, which it has by then lifted off the stack.
MODE_RULE_LOOKUP: Callable[..., Any] = torch._library.simple_registry.find_torch_dispatch_rule


def is_higher_order(op: object) -> bool:
    """Whether an op takes functions as arguments, as `torch.cond` does. Such an op has no schema."""
    return isinstance(op, torch._ops.HigherOrderOperator)


active_fake_mode: Callable[[], object | None] = partial(_C._get_dispatch_mode, _FAKE)


in_function_transform: Callable[[], bool] = _C._are_functorch_transforms_active


@contextmanager
def unseen() -> Iterator[None]:
    """Ops in here reach no mode, ours or the user's."""
    with _C._DisableTorchDispatch(), _C.DisableTorchFunction():
        yield


def without_wrapper(op: Any) -> Any:
    """The C++ function that calling an operator goes to."""
    return op._op


def dispatches_itself(kind: Any) -> bool:
    """Whether a tensor type turns ops into other ops, as `DTensor` does. A fake tensor stands for a plain one."""
    return kind.__torch_dispatch__ is not _C._disabled_torch_dispatch_impl and not issubclass(
        kind, torch._subclasses.FakeTensor
    )


def _lift_user_modes() -> list[Any]:
    modes = []
    while (size := _C._len_torch_dispatch_stack()) and not hasattr(_C._get_dispatch_stack_at(size - 1), "_mode_key"):
        modes.append(_C._pop_torch_dispatch_stack(None))
    return modes[::-1]


def insert_mode(mode: TorchDispatchMode) -> None:
    """Put a mode beneath the user's. `__exit__` pops whichever is on top, so theirs must stay there."""
    for each in (mode, *_lift_user_modes()):
        _C._push_on_torch_dispatch_stack(each)


def remove_mode(mode: TorchDispatchMode) -> bool:
    """Returns whether the mode was active on this thread."""
    modes = _lift_user_modes()
    for each in modes:
        if each is not mode:
            _C._push_on_torch_dispatch_stack(each)
    return mode in modes


def restoring_blocks() -> int:
    """How many open blocks will end by putting back the dispatch keys that they began with.

    A mode that is removed inside one gets its key back, and the next op fails. One that is inserted there loses it.
    """
    compiled = sum(frame.f_code.co_name == "compile_wrapper" for frame, _ in traceback.walk_stack(sys._getframe()))
    return compiled + torch.is_inference_mode_enabled()


def modes_lost_their_key() -> bool:
    return bool(_C._len_torch_dispatch_stack()) and not _C._dispatch_tls_is_dispatch_key_included(_KEYS.Python)


@contextmanager
def mode_active(mode: TorchDispatchMode) -> Iterator[None]:
    insert_mode(mode)
    try:
        yield
    finally:
        remove_mode(mode)


def schema_of(op: Any) -> Any:
    return op._schema


def _has_kernel(op: Any, key: Any) -> bool:
    name = op.name()
    return bool(_C._dispatch_has_kernel(name) and _C._dispatch_has_kernel_for_dispatch_key(name, key))


def is_composite(op: Any) -> bool:
    return _has_kernel(op, _KEYS.CompositeImplicitAutograd)


def has_own_kernel(op: Any, tensor: torch.Tensor) -> bool:
    """Whether a composite op has a kernel for this kind of tensor, which then runs in place of its decomposition."""
    backends = _C._dispatch_keys(tensor) & _C._dispatch_keyset_full_after(_KEYS.BackendSelect)
    return tensor.is_nested or _has_kernel(op, backends.highestPriorityTypeId())


def call_composite(op: Any, args: Any, kwargs: Any) -> Any:
    """Run the C++ decomposition. `op.decompose` prefers a Python one, which may round differently."""
    return op._op_dk(_KEYS.CompositeImplicitAutograd, *args, **kwargs)


@contextmanager
def as_without_mode(op: Any) -> Iterator[None]:
    """Give an op's inner calls what a mode's handler switches off.

    That is lazy conjugates and negations, autocast, and under `inference_mode` the tracking of views and versions.
    """
    keys = (*_AUTOCAST_KEYS, _KEYS.ADInplaceOrView) if torch.is_inference_mode_enabled() else _AUTOCAST_KEYS
    with _C._RestorePythonTLSSnapshot():
        active = [key for key in keys if not _C._dispatch_tls_is_dispatch_key_excluded(key)]
    # An op with a rule of its own for one of these runs its body with that one off.
    active = [key for key in active if not _has_kernel(op, key)]
    with ExitStack() as stack:
        for key in (_KEYS.Conjugate, _KEYS.Negative, *active):
            stack.enter_context(_C._SetExcludeDispatchKeyGuard(key, False))
        yield


# Tensors


# Tells storages apart, also those on the meta device, which have no address.
storage_key: Callable[[torch.UntypedStorage], int] = attrgetter("_cdata")
# The key of a tensor's storage, without making a Python object of that storage.
storage_of: Callable[[torch.Tensor], int] = _C._storage_address


_PLAIN = (torch.Tensor, torch.nn.Parameter)


def local_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The plain tensors that hold a tensor's data on this rank: a shard, or a quantised weight and its scales."""
    if (kind := type(tensor)) not in _PLAIN and (flatten := getattr(kind, "__tensor_flatten__", None)):
        inner = (getattr(tensor, name) for name in flatten(tensor)[0])
        return [part for item in inner if isinstance(item, torch.Tensor) for part in local_parts(item)]
    if tensor.layout is torch.strided:
        return [] if tensor.is_nested else [tensor]
    with torch.no_grad(), _C._DisableTorchDispatch():
        return _sparse_parts(tensor)


def _sparse_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    if tensor.layout is torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return []


def stored_elements(tensor: torch.Tensor) -> int:
    return int(tensor._nnz())


def holds_packed_weights(module: torch.nn.Module) -> bool:
    """Whether `torch.ao.quantization` has put a module's weights in an opaque object."""
    return isinstance(module.__dict__.get("_packed_params"), torch.ScriptObject)


def is_flattened(parameter: torch.Tensor) -> bool:
    """Whether FSDP1 or DeepSpeed ZeRO-3 has merged or partitioned a parameter."""
    return any(hasattr(parameter, mark) for mark in ("_is_flat_param", "_fsdp_flattened", "ds_numel"))


def matmuls_use_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")
