"""Every private PyTorch name that we rely on. A test pins each one."""

from __future__ import annotations

import contextlib
import copy
import ctypes
import functools
import importlib
import inspect
import logging
import sys
import threading
import types
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode
from torch.utils import _python_dispatch, checkpoint
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack


class DispatchMode(TorchDispatchMode):
    """One of ours, which need not see inside our kernels."""


class Witness(DispatchMode):
    """For where `torch.compile` is not running. It does not import that, which takes a second."""

    def looks_away(self) -> None:
        """What follows is `unobserved`."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


class FunctionMode(TorchFunctionMode):
    """One of ours."""


# `Module.__call__` runs what is in this slot, if anything. Most modules leave it out of pickles.
CALL_SLOT = "_compiled_call_impl"
# Otherwise it runs this method: the module's hooks and `forward`.
OWN_CALL = "_call_impl"
# The one function behind `backward` and `autograd.grad`, by its path under `torch`.
ENGINE_ENTRY = "autograd._engine_run_backward"
# Every fused step. Each takes lists of parameters, gradients and state, and bumps no version.
FUSED_STEPS = "_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_"
# A step calls it for each group, with lists to fill, and steps what is in them. Adam's takes six,
# and makes missing state. `torch.compile` gives AdamW a copy of its own.
STEPPED = "AdamW", "Adam", "SGD", "RMSprop"
STEP_GATHERS = tuple(f"optim.{name}._init_group" for name in STEPPED)


def own_call(module: nn.Module) -> Callable[..., Any]:
    """What calling `module` does when the call slot is empty: its hooks and `forward`."""
    return module._call_impl


def is_compiled(module: nn.Module) -> bool:
    is_wrapper = "_orig_mod" in module._modules or isinstance(module, torch.jit.ScriptModule)
    return is_wrapper or vars(module).get(CALL_SLOT) is not None


def is_module_call(function: Any) -> bool:
    """Whether it is PyTorch's own `Module.__call__`, which chooses between those two."""
    return function is nn.Module._wrapped_call_impl


def is_bare(module: nn.Module) -> bool:
    """Whether it has neither parameters nor layers, as a loss or an activation."""
    return not (module._parameters or module._modules)


def wrapped(module: nn.Module) -> nn.Module | None:
    """Its only layer, if it has no parameters of its own."""
    layers = module._modules
    return None if module._parameters or len(layers) != 1 else next(iter(layers.values()))


_eval_frame: Any = torch._C._dynamo.eval_frame
# Gives something while `torch.compile` is watching this thread's frames.
dynamo_callback = _eval_frame.get_eval_frame_callback


def hide_from_dynamo(function: Any) -> None:
    """`torch.compile` then passes over its frame, and still compiles what it calls."""
    action = _eval_frame._FrameAction
    strategy = _eval_frame._FrameExecStrategy(action.SKIP, action.DEFAULT)
    _eval_frame.set_code_exec_strategy(function.__code__, strategy)


@functools.cache
def opened(function: Any) -> Callable[..., Any]:
    """A copy of one of `torch.nn.functional`'s Python functions that is not sent to a mode."""
    namespace = function.__globals__ | {"has_torch_function": lambda _: False}
    return types.FunctionType(function.__code__, namespace, None, function.__defaults__)


def in_custom_backward() -> bool:
    """Whether the innermost backward pass is in the `backward` of an `autograd.Function`."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code.co_name != "_engine_run_backward":
        if frame.f_code.co_qualname.startswith("BackwardCFunction."):
            return True
        frame = frame.f_back
    return False


def submodules(module: nn.Module) -> list[nn.Module]:
    """`module.modules()` at a third of the cost, since every model call needs it."""
    found, seen = [module], {id(module)}
    for parent in found:
        for child in parent._modules.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return found


def module_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return [hook for name in HOOK_TABLES for hook in getattr(module, name).values()]


# If these are all empty, and its `OWN_CALL` is this one, calling a module just calls `forward`.
HOOK_TABLES = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
GLOBAL_TABLES = tuple(getattr(nn.modules.module, f"_global{name}") for name in HOOK_TABLES)
PYTORCHS_OWN_CALL = nn.Module._call_impl


def has_global_module_hooks() -> bool:
    return any(GLOBAL_TABLES)


def tensor_hooks(tensor: Tensor) -> tuple[dict[int, Any], dict[int, Any]]:
    """The live tables of a tensor's gradient hooks and of its after-accumulation hooks."""
    return tensor._backward_hooks or {}, tensor._post_accumulate_grad_hooks or {}


def base_of(tensor: Tensor) -> Tensor | None:
    return tensor._base


def version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def in_custom_function() -> bool:
    """Whether the `forward` of an `autograd.Function` is running."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def saved_tensors_are_hooked() -> bool:
    """True under activation checkpointing, which runs the same code again during backward."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def packing_hook() -> Any:
    """The one that is given each tensor that autograd saves now, or None."""
    return (torch._C._autograd._top_saved_tensors_default_hooks(False) or [None])[0]


def in_functional_transform() -> bool:
    """True under `torch.func.vmap`, `grad` and the like, and while tracing."""
    return torch._C._are_functorch_transforms_active() or torch._C._get_tracing_state() is not None


def enable_step_hooks(optimizer: Optimizer) -> None:
    """Does to the optimizer's class what its constructor would."""
    optimizer._patch_step_function()


def runs_step_hooks(step: Callable[..., Any]) -> bool:
    return getattr(step, "hooked", False)


def step_function(kind: type[Optimizer], with_hooks: bool) -> Callable[..., Any]:
    """The class's `step`, with or without PyTorch's wrapper that runs the step hooks."""
    if with_hooks:
        enable_step_hooks(object.__new__(kind))
    step: Any = kind.step
    return step.__wrapped__ if runs_step_hooks(step) and not with_hooks else step


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")


def has_onednn_linear() -> bool:
    return torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def replace_fetch(iterator: Any, make: Callable[[Any], Callable[[Any], Any]]) -> None:
    """Has a single-process loader iterator turn indices into a batch with `make(old fetch)`."""
    fetcher = iterator._dataset_fetcher
    # A copy's method, or the fetcher would be a cycle that holds the dataset until collected.
    fetcher.fetch = make(copy.copy(fetcher).fetch)


def has_own_iterator(loader: torch.utils.data.DataLoader[Any]) -> bool:
    own = getattr(loader._get_iterator, "__func__", None)
    return own is not torch.utils.data.DataLoader._get_iterator


def batched_dataset(iterator: Any) -> Any:
    """The dataset that PyTorch's own single-process iterator gives to `default_collate`, if so."""
    data: Any = torch.utils.data
    if type(iterator) is not data.dataloader._SingleProcessDataLoaderIter:
        return None
    fetcher: Any = iterator._dataset_fetcher
    is_plain = type(fetcher) is data._utils.fetch._MapDatasetFetcher and fetcher.auto_collation
    return fetcher.dataset if is_plain and fetcher.collate_fn is data.default_collate else None


def collates_by_stacking() -> bool:
    """Whether `default_collate` still turns tuples of tensors into a list of stacked tensors."""
    collate = torch.utils.data._utils.collate
    table = collate.default_collate_fn_map
    return table.get(Tensor) is collate.collate_tensor_fn and not issubclass(tuple, tuple(table))


def has_own_step_hooks(optimizer: Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


# How many owners a tensor has in C++: its Python object, and any graph that saved it.
native_owners: Callable[[Tensor], int] = Tensor._use_count  # type: ignore[attr-defined]


def written_arguments(operator: Any) -> list[tuple[int, str]]:
    """The place and name of each argument that such an operator declares it changes."""
    arguments = enumerate(operator._schema.arguments)
    return [(i, a.name) for i, a in arguments if a.alias_info and a.alias_info.is_write]


def own_parameters(module: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in module._parameters.values() if parameter is not None]


# Where a loader with `persistent_workers` keeps its processes between epochs.
LOADER_ITERATOR = "_iterator"


def hook_tables(tensor: Tensor) -> list[Any]:
    """The two tables of `tensor_hooks` themselves, each None until a hook is first added."""
    return [tensor._backward_hooks, tensor._post_accumulate_grad_hooks]


def set_hook_tables(tensor: Tensor, tables: list[Any]) -> None:
    for name, table in zip(("_backward_hooks", "_post_accumulate_grad_hooks"), tables, strict=True):
        if getattr(tensor, name) is not table:
            setattr(tensor, name, table)


def overrides_dispatch(kind: type[Tensor]) -> bool:
    """Whether a tensor subclass runs operators itself, and so may have no memory of its own."""
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def gradients(
    roots: Any, seeds: Any, leaves: Any, retain_graph: bool = False, create_graph: bool = False
) -> Any:
    """`autograd.grad`, past whatever has replaced the engine's entry."""
    run = torch.autograd.graph._engine_run_backward
    return run(roots, seeds, retain_graph, create_graph, leaves, True, accumulate_grad=False)


def has_memory(tensor: Tensor) -> bool:
    """False for the stand-ins of `vmap` and of a subclass that runs operators itself."""
    return type(tensor) is Tensor and torch._C._has_storage(tensor) and not tensor._is_zerotensor()


def in_dispatch_mode() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def is_observed() -> bool:
    """Whether a mode that is not ours, or anomaly detection, expects to see PyTorch's operators."""
    return torch.is_anomaly_enabled() or has_other_modes()


def has_other_modes() -> bool:
    if torch._C._len_torch_dispatch_stack() and not all(
        isinstance(mode, DispatchMode) for mode in _get_current_dispatch_mode_stack()
    ):
        return True
    return torch._C._len_torch_function_stack() > 0 and not all(
        isinstance(mode, (FunctionMode, DeviceContext)) for mode in function_modes()
    )


def function_modes() -> list[Any]:
    return torch.overrides._get_current_function_mode_stack()


def remove_function_mode(mode: TorchFunctionMode) -> None:
    """From wherever it is in the stack, if it is there."""
    native, above = torch._C, []
    if native._len_torch_function_stack() == 1 and native._get_function_stack_at(0) is mode:
        native._pop_torch_function_stack()
        return
    while any(each is mode for each in function_modes()):
        above.append(torch._C._pop_torch_function_stack())
    for each in reversed(above):
        if each is not mode:
            torch._C._push_on_torch_function_stack(each)


def add_outermost_function_mode(mode: TorchFunctionMode) -> None:
    """Below those that `with` blocks will pop. That of `set_default_device` stays first."""
    if not torch._C._len_torch_function_stack():
        return torch._C._push_on_torch_function_stack(mode)
    above, first = [], getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    while torch._C._len_torch_function_stack() and function_modes()[-1] is not first:
        above.append(torch._C._pop_torch_function_stack())
    for each in (mode, *reversed(above)):
        torch._C._push_on_torch_function_stack(each)


def _matmul_precision() -> tuple[Any, Any]:
    if not hasattr(torch._C, "_get_fp32_precision_getter"):
        return torch.get_float32_matmul_precision, torch.set_float32_matmul_precision
    own = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter
    get, change = (functools.partial(each, "mkldnn", "matmul") for each in own)
    return get, change


# A getter and a setter for each. The public ones wrap them, and take twice as long.
BACKEND_FLAGS = (
    (torch._C._get_mkldnn_enabled, torch._C._set_mkldnn_enabled),
    (torch._C._get_flash_sdp_enabled, torch._C._set_sdp_use_flash),
    (torch._C._get_math_sdp_enabled, torch._C._set_sdp_use_math),
    _matmul_precision(),
)


def is_operator(function: Any) -> bool:
    """Whether it is one of `torch.ops`."""
    return isinstance(function, (torch._ops.OpOverload, torch._ops.OpOverloadPacket))


def declares_a_write(name: str) -> bool:
    """Whether a schema of ATen's operator of that name changes an argument other than `out`."""
    schemas = torch._C._jit_get_schemas_for_operator(f"aten::{name}")
    arguments = (each for schema in schemas for each in schema.arguments if not each.kwarg_only)
    return any(each.alias_info and each.alias_info.is_write for each in arguments)


def has_storage(tensor: Tensor) -> bool:
    """False for sparse and nested tensors, and for a subclass that wraps other tensors."""
    is_wrapper = overrides_dispatch(type(tensor)) or tensor.is_nested
    return not is_wrapper and torch._C._has_storage(tensor)


def takes_flash_kernel(*arguments: Any, **options: Any) -> bool:
    """For these arguments of `scaled_dot_product_attention`. Otherwise it takes its math path."""
    return (
        torch._fused_sdp_choice(*arguments, **options) == torch._C._SDPBackend.FLASH_ATTENTION.value
    )


def softmax_backward(grad: Tensor, output: Tensor) -> Tensor:
    return torch._softmax_backward_data(grad, output, -1, output.dtype)


def unsafe_view(tensor: Tensor, shape: Any) -> Tensor:
    """A new tensor in another shape, which autograd does not take for a view."""
    return torch.ops.aten._unsafe_view.default(tensor, shape)


def in_forward_mode() -> bool:
    """Whether tensors may carry tangents, for forward-mode differentiation."""
    return torch.autograd.forward_ad._current_level >= 0


def safe_softmax(scores: Tensor) -> Tensor:
    """As in PyTorch's attention: a row with everything masked gives zeros."""
    return torch._safe_softmax(scores, -1)


def without_subclasses() -> contextlib.AbstractContextManager[Any]:
    """Inside, a tensor subclass's `__torch_function__` is not called."""
    return torch._C.DisableTorchFunctionSubclass()


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Inside, no subclass and no function or dispatch mode sees what is done."""
    for mode in _get_current_dispatch_mode_stack() if _dispatch_modes() else ():
        if isinstance(mode, Witness):
            mode.looks_away()
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def hidden_from_others() -> contextlib.AbstractContextManager[Any]:
    """As `unobserved`, but for a dispatch mode of ours that is alone."""
    return unobserved() if has_other_modes() else without_modes()


_OPTIMIZERS = sys.modules[Optimizer.__module__]


def global_step_hooks() -> list[Callable[..., Any]]:
    """Those before, and those after, every optimizer's step."""
    tables = _OPTIMIZERS._global_optimizer_pre_hooks, _OPTIMIZERS._global_optimizer_post_hooks
    return [hook for table in tables for hook in table.values()]


def has_step_hooks(optimizer: Optimizer) -> bool:
    """Whether any hook that is not ours sees its steps."""
    homes = (str(getattr(hook, "__module__", "")) for hook in global_step_hooks())
    return has_own_step_hooks(optimizer) or not all(h.startswith("nano_accel.") for h in homes)


def has_one_global_step_hook() -> bool:
    """One before every optimizer's step, and one after."""
    return (
        len(_OPTIMIZERS._global_optimizer_pre_hooks)
        == len(_OPTIMIZERS._global_optimizer_post_hooks)
        == 1
    )


def other_views(tensor: Tensor) -> int:
    """How many other tensors and arrays share the memory of `tensor`."""
    storage = tensor.untyped_storage()  # held, or only some versions would count this object
    return storage_owners(storage_handle(storage)) - 2


@contextlib.contextmanager
def unpickling() -> Iterator[None]:
    """PyTorch holds on to every sparse tensor that is unpickled, until the next `torch.load`."""
    utils: Any = torch._utils
    of_thread = getattr(utils, "_get_sparse_tensors_to_validate", None)
    held = of_thread() if of_thread else utils._sparse_tensors_to_validate
    count = len(held)
    try:
        yield
    finally:
        del held[count:]


def sequence_number(node: Any) -> int:
    """Grows with each autograd node that a thread makes."""
    return node._sequence_nr()


def next_sequence_number() -> int:
    return torch._C._autograd._get_sequence_nr()


def run_last(root: Any, first: int) -> None:
    """Gives the nodes under `root`, from that sequence number on, the lowest priority."""
    waiting = [root]
    for node in waiting:
        if node is not None and node.next_functions and node._sequence_nr() >= max(first, 1):
            node._set_sequence_nr(0)
            waiting += next_nodes(node)


def next_nodes(node: Any) -> list[Any]:
    return [each for each, _ in node.next_functions if each is not None]


def embedded_rows(node: Any) -> Tensor | None:
    """The rows that a dense embedding's backward node will write to. None for any other node."""
    if node.name() != "EmbeddingBackward0" or node._saved_sparse:
        return None
    # Under activation checkpointing, reading them would run the forward again. Torch 2.8 can't
    # tell whether that is so.
    return None if getattr(node._raw_saved_indices, "unpack_hook", True) else node._saved_indices


def inductor(graph: Any, inputs: list[Any], **options: Any) -> Callable[..., Any]:
    """What `torch.compile` makes of a traced graph."""
    from torch._functorch import config
    from torch._inductor.compile_fx import compile_fx

    # Where torch can, backward is compiled now too, while a failure can still be recovered from.
    early: Any = {
        name: True for name in ["force_non_lazy_backward_lowering"] if hasattr(config, name)
    }
    with config.patch(early):
        return compile_fx(graph, inputs, config_patches=options)  # type: ignore[return-value]


def repeatable_backward() -> contextlib.AbstractContextManager[None]:
    """What is compiled and run inside this may be given `retain_graph=True`."""
    from torch._functorch import config

    return config.patch(donated_buffer=False)


# The name of the autograd node of such a graph, and the switch that compiling turns off.
COMPILED_NODE = "CompiledFunctionBackward"
DISTRIBUTION_CHECKS = "distributions.Distribution._validate_args"


# Every loader's iterator gives its batches through this method.
NEXT_BATCH = "utils.data.dataloader._BaseDataLoaderIter.__next__"


def make_state(optimizer: Optimizer, group: dict[str, Any]) -> bool:
    """Makes the first state of the group's parameters that have gradients. False if it can't."""
    make = getattr(optimizer, "_init_group", None)
    if make is not None:
        make(group, *([] for _ in range(len(inspect.signature(make).parameters) - 1)))
    return make is not None


# PyTorch's operations on lists of tensors: `foreach.add_` is `torch._foreach_add_`.
foreach = types.SimpleNamespace(
    **{n.removeprefix("_foreach_"): f for n, f in vars(torch).items() if n.startswith("_foreach_")}
)


# Copy-on-write: a clone that shares the memory until either side asks for it to write to.
lazy_clone = torch._lazy_clone
LAZY_CLONE = torch.ops.aten._lazy_clone.default
is_copy_on_write = torch._C._is_cow_tensor  # type: ignore[attr-defined]
_address = Tensor.data_ptr
# Where a tensor's storage begins. It does not count as a write.
storage_address = torch._C._data_address  # type: ignore[attr-defined]


def cpu_facts() -> dict[str, str]:
    """In the words of Linux's /proc/cpuinfo, from the cpuinfo library that PyTorch holds."""
    cpu: Any = torch.cpu
    if hasattr(cpu, "get_capabilities"):
        facts = cpu.get_capabilities()
    else:
        facts = {"avx2": cpu._is_avx2_supported(), "avx512_bf16": cpu._is_avx512_bf16_supported()}
    flags = {"flags": " ".join(name for name, value in facts.items() if value is True)}
    return flags | ({"model name": facts["cpu_name"]} if facts.get("cpu_name") else {})


def address_to_read(tensor: Tensor) -> int:
    """`data_ptr` counts as a write, and would copy memory that is shared copy-on-write."""
    if not is_copy_on_write(tensor):
        return _address(tensor)
    return storage_address(tensor) + tensor.storage_offset() * tensor.element_size()


def addresses_to_read(tensors: list[Tensor]) -> Iterator[int]:
    return map(address_to_read if any(map(is_copy_on_write, tensors)) else _address, tensors)


_CPU = torch.device("cpu")


class _WithoutMemory(Tensor):
    __torch_dispatch__ = classmethod(lambda *_: NotImplemented)  # type: ignore[assignment]


def tensor_without_memory(shape: Any, strides: Any, dtype: Any, requires_grad: bool) -> Tensor:
    """Its type is exactly `Tensor`. Operators go to the `__torch_dispatch__` in its `__dict__`."""
    tensor: Any = Tensor._make_wrapper_subclass(  # keywords would take a fifth longer
        _WithoutMemory, shape, strides, None, None, dtype, torch.strided, _CPU, False, requires_grad
    )
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    tensor.__class__ = Tensor
    return tensor


def swap(first: Tensor, second: Tensor) -> None:
    """Each Python object gets the other's tensor, with its place in autograd's graph."""
    torch._C._swap_tensor_impl(first, second)


def forget_hook_table(tensor: Tensor) -> None:
    tensor._backward_hooks = None


@contextlib.contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    autograd: Any = torch._C._autograd
    popped = []
    try:
        while (top := autograd._top_saved_tensors_default_hooks(False)) is not None:
            autograd._pop_saved_tensors_default_hooks()
            popped.append(top)
        yield
    finally:
        for pair in reversed(popped):
            autograd._push_saved_tensors_default_hooks(*pair)


# `autograd.Function.apply` looks this up on its class before it looks at its arguments.
FIRST_OF_APPLY = "setup_context"
ON_APPLY = f"autograd.function.FunctionMeta.{FIRST_OF_APPLY}"
# Like it, these hand their arguments on past `__torch_function__`, and the next start code that
# may find tensors anywhere.
HIDDEN_CALLS = (
    "_C.ScriptFunction.__call__",
    "_C.ScriptMethod.__call__",
    "utils.dlpack.to_dlpack",
    "to_dlpack",
)
# These give their tensor another class, past `__torch_function__`.
CLASS_CHANGES = "Tensor.__new__", "Tensor._make_subclass", "Tensor.as_subclass"
TRANSFORM_STARTS = (
    "_functorch.vmap.vmap_increment_nesting",
    "_functorch.eager_transforms.grad_increment_nesting",
    "_functorch.eager_transforms.jvp_increment_nesting",
)
COMPILED_START = "_dynamo.eval_frame._callback_from_stance"
# Activation checkpointing makes a frame, saves its inputs, and then sets hooks for saved tensors.
CHECKPOINT_START = "utils.checkpoint._CheckpointFrame.__init__"
CHECKPOINT_HOOKS = "utils.checkpoint._checkpoint_hook"
REENTRANT_FORWARD = "utils.checkpoint.CheckpointFunction.forward"
# Ends the second run of a checkpointed function, once it has saved all that the first did.
StopRecomputation = checkpoint._StopRecomputationError


def has_dynamo() -> bool:
    return "torch._dynamo.eval_frame" in sys.modules


def prepare_meta_device() -> None:
    """Its operators import Dynamo. In torch 2.8 that fails for good if it is done `unobserved`."""
    if not has_dynamo() and torch.__version__ < "2.9":
        with observed_anew():
            importlib.import_module("torch._dynamo")


# The two halves of `clip_grad_norm_`, which finds them by their names.
TOTAL_NORM = "nn.utils.clip_grad._get_total_norm"
CLIP_WITH_NORM = "nn.utils.clip_grad._clip_grads_with_norm_"


def guard_for(tensors: list[Tensor]) -> Callable[..., bool]:
    """It tells whether others have their types, dtypes, devices, sizes and strides.

    It must be given just as many.
    """
    sizes = {"dynamic_dims_sizes": None, "dynamic_dims_strides": None}
    return torch._C._dynamo.guards.TensorGuards(*tensors, **sizes).check


without_modes = torch._C.DisableTorchFunction
# As `torch.autograd.graph.increment_version`, for a list.
increment_versions = torch._C._increment_version
# Properties of a tensor that tell nothing of its history.
FACTS = ("_cdata",)
# As `torch.empty_strided(shape, strides, dtype=dtype)`, past the dispatcher.
empty_strided = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
# As `version` and `tensor_hooks`, but with no frame of Python for each tensor.
VERSION = attrgetter("_version")
HOOKS_OF = attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")
# From a storage to a number, and from that to how many tensors and objects have the storage.
storage_handle = attrgetter("_cdata")
storage_owners = torch._C._storage_Use_Count


_dispatch_modes, _is_anomalous = torch._C._len_torch_dispatch_stack, torch._C.is_anomaly_enabled
_is_autocast, _is_tracing = torch._C._is_any_autocast_enabled, torch._C._is_tracing
_is_transformed = torch._C._are_functorch_transforms_active
_saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks
_forward_ad = torch.autograd.forward_ad


def is_undisturbed() -> bool:
    """Whether autograd and the operators are as usual: no autocast, hook, mode or transform."""
    return not (
        _dispatch_modes()
        or _is_anomalous()
        or _is_autocast()
        or _is_transformed()
        or _saved_tensor_hooks(False)
        or _is_tracing()
        or _forward_ad._current_level >= 0
    )


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Sets aside the dispatch modes, and the transforms of `torch.func`."""
    from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

    with _python_dispatch._disable_current_modes(), temporarily_clear_interpreter_stack():
        yield


def joined_dimension(node: Any) -> int:
    """Of `cat` or `stack`. A negative one is kept as an unsigned number."""
    return ctypes.c_int64(node._saved_dim).value


def bare(overload: Any) -> Callable[..., Any]:
    """The operator without its frame of Python."""
    return overload._op


def operator_name(overload: Any) -> str:
    """With its namespace, unless that is ATen's."""
    return overload._schema.name.removeprefix("aten::")


def is_zeros(tensor: Tensor) -> bool:
    """Whether it stands for zeros, and has no memory."""
    return tensor._is_zerotensor()


@functools.cache
def _saved_names(kind: type) -> list[str]:
    if issubclass(kind, torch.autograd.function.BackwardCFunction):
        return ["saved_tensors"]
    return [name.removeprefix("_raw") for name in dir(kind) if name.startswith("_raw_saved_")]


def has_freed_tensors(node: Any) -> bool:
    """Whether it had saved a tensor, and a backward pass has freed that."""
    try:
        for name in _saved_names(node.__class__):
            getattr(node, name)
    except RuntimeError:
        return True
    return False


def has_accumulation_hooks(leaf: Tensor) -> bool:
    """Whether Python has a hook on the node that adds to its `grad`."""
    node = torch.autograd.graph.get_gradient_edge(leaf).node
    with node.register_hook(id) as after, node.register_prehook(id) as before:
        return max(len(each.hooks_dict_ref() or ()) for each in (after, before)) > 1


def is_profiled() -> bool:
    return torch._C._autograd._profiler_enabled()


@contextlib.contextmanager
def hidden_from_profiler() -> Iterator[None]:
    torch._C._autograd._enable_record_function(False)
    try:
        yield
    finally:
        torch._C._autograd._enable_record_function(True)


def dispatch_keys() -> tuple[Any, Any]:
    """This thread's, which say whether autograd and autocast see its operators."""
    return torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()


def with_dispatch_keys(keys: tuple[Any, Any]) -> contextlib.AbstractContextManager[Any]:
    return torch._C._ForceDispatchKeyGuard(*keys)


@contextlib.contextmanager
def observed_anew() -> Iterator[None]:
    """Undoes `unobserved`, and sets aside the function modes that are in force."""
    keys = torch._C.DispatchKey.Python, torch._C.DispatchKey.PythonTLSSnapshot
    with contextlib.ExitStack() as stack:
        while torch._C._len_torch_function_stack():
            stack.callback(
                torch._C._push_on_torch_function_stack, torch._C._pop_torch_function_stack()
            )
        stack.enter_context(torch._C._EnableTorchFunction())
        for key in keys:
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        yield


@functools.cache
def _fake_mode() -> Any:
    from torch._subclasses import fake_tensor

    return fake_tensor.FakeTensorMode()


_faking = threading.RLock()


@contextlib.contextmanager
def faking() -> Iterator[None]:
    """Inside, new tensors have no values, and have the dtypes and strides that real ones would."""
    log = logging.getLogger("torch._subclasses.fake_tensor")  # it logs what it raises
    with _faking, observed_anew(), _fake_mode():
        before, log.disabled = log.disabled, True
        try:
            yield
        finally:
            log.disabled = before


are_aliases = torch._C._is_alias_of  # type: ignore[attr-defined]


def traced(function: Callable[..., Any], inputs: Any) -> Any:
    """As a graph of ATen's operators, for `inductor`."""
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(lambda *given: function(*given), tracing_mode="fake")(*inputs)


def edge_of(tensor: Tensor) -> Any:
    """Its place in autograd's graph, which it keeps alive, unlike its memory."""
    return torch.autograd.graph.GradientEdge(tensor.view_as(tensor).grad_fn, 0)  # type: ignore[arg-type]


def version_counter(tensor: Tensor) -> Tensor:
    """An empty tensor whose version is that one's."""
    counter = tensor.detach()
    counter.data = tensor.new_empty(0)
    return counter


def accumulate(roots: Any, seeds: Any, leaves: Any, retain_graph: bool) -> None:
    """`backward`, past whatever has replaced the engine's entry."""
    run = torch.autograd.graph._engine_run_backward
    run((*roots,), (*seeds,), retain_graph, False, (*leaves,), True, accumulate_grad=True)


# Of the running backward pass.
backward_number = torch._C._current_graph_task_id
# False in `autograd.grad`, and in a `backward` that was given `inputs`.
goes_to_every_leaf = torch.autograd._is_checkpoint_valid
retains_graph = torch._C._autograd._get_current_graph_task_keep_graph


def is_wanted(node: Any) -> bool:
    """Whether the running backward pass has a use for the gradient that goes to it."""
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # it is a leaf's, whose gradient `autograd.grad` returns
        return True


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and the values, coalesced or not."""
    return tensor._indices(), tensor._values()


def is_custom_operator(function: Any) -> bool:
    """Whether it is one of `torch.ops` that a library has added."""
    if isinstance(function, torch._ops.OpOverload):
        function = function.overloadpacket
    is_operator = isinstance(function, torch._ops.OpOverloadPacket)
    return is_operator and not function._qualified_op_name.startswith("aten::")
