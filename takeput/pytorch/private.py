"""Every private name of PyTorch's that takeput uses, so that a new release breaks one file.

Each has no public equivalent, or only one that is too slow for a warm call. The compiler's modules
take seconds to import, so the functions that need them import them.
"""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import Function, forward_ad
from torch.autograd.function import _SingleLevelFunction
from torch.utils import _python_dispatch, _pytree

_C: Any = torch._C  # its stubs leave out several of these names
tree_leaves, tree_map = _pytree.tree_leaves, _pytree.tree_map
check_with, assert_async = torch._check_with, torch._assert_async

# Tensors and their memory

base_of = attrgetter("_base")  # a view's base, or None for any other tensor
version_of = attrgetter("_version")
has_storage, is_alias_of = _C._has_storage, _C._is_alias_of


def mark_written(tensor: torch.Tensor) -> None:
    """As `increment_version`, but fast enough for the short path."""
    _C._increment_version((tensor,))


def stored_values(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the values of a sparse tensor, even if uncoalesced, or a dense tensor itself."""
    return tensor._values() if tensor.is_sparse else tensor


def local(tensor: torch.Tensor) -> torch.Tensor:
    """Returns this rank's part of a DTensor, or any other tensor unchanged."""
    return getattr(tensor, "_local_tensor", tensor)


def is_zero_tensor(tensor: torch.Tensor) -> bool:
    """Whether the tensor is one of autograd's zero tensors, which have no memory."""
    return bool(tensor._is_zerotensor())


def storage_use_count(storage: torch.UntypedStorage) -> int:
    return int(_C._storage_Use_Count(storage._cdata))


# Tracers, transforms and the dispatcher

are_transforms_active = _C._are_functorch_transforms_active
below_autograd = _C._AutoDispatchBelowAutograd
is_legacy_batched = _C._functorch.is_legacy_batchedtensor
add_batch_dim, remove_batch_dim = torch._add_batch_dim, torch._remove_batch_dim
_modes, _is_jit_tracing = _C._len_torch_dispatch_stack, _C._is_tracing
_has_function_modes, _PRE_DISPATCH = _C._is_torch_function_mode_enabled, _C.DispatchKey.PreDispatch


def is_in_torch_ops(module: str) -> bool:
    """Whether `module` is where the operators of `torch.ops` say that they are defined."""
    return module.startswith("torch._ops")


def is_eager() -> bool:
    """Returns False under a tracer, a mode or a transform. The short path calls this every time."""
    if _modes() or are_transforms_active() or _is_jit_tracing() or forward_ad._current_level >= 0:
        return False
    # Export traces by a function mode. So does `torch.set_default_device`, which is harmless.
    return not (_has_function_modes() and _C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH))


def outside_tracers() -> AbstractContextManager[Any]:
    guard: AbstractContextManager[Any] = _python_dispatch._disable_current_modes()
    return guard


def is_in_dual_level() -> bool:
    return bool(forward_ad._current_level >= 0)


def legacy_vmap_level() -> int:
    level: int = _C._vmapmode_increment_nesting() - 1
    _C._vmapmode_decrement_nesting()
    return level


def below_autocast() -> AbstractContextManager[None]:
    """Disables autocast. Unlike `torch.autocast`, this leaves no trace in an exported program."""
    cpu, cuda = map(_C.DispatchKeySet, (_C.DispatchKey.AutocastCPU, _C.DispatchKey.AutocastCUDA))
    guard: AbstractContextManager[None] = _C._ExcludeDispatchKeyGuard(cpu | cuda)
    return guard


def is_exporting_onnx() -> bool:
    """Whether the ONNX exporter that is built on `torch.export` is running.

    The legacy exporter needs no test: it rejects our operators with an error that names them.
    """
    flags = sys.modules.get("torch.onnx._internal.exporter._flags")
    return flags is not None and bool(flags._is_onnx_exporting)


def named_arguments(node: torch.fx.Node) -> dict[str, Any]:
    """Returns the arguments of an ATen call by name, with defaults for those that it omits."""
    arguments = node.target._schema.arguments
    defaults = {x.name: x.default_value for x in arguments if x.has_default_value()}
    return defaults | dict(zip((x.name for x in arguments), node.args, strict=False)) | node.kwargs


def is_mutating(operator: Any) -> bool:
    return bool(operator._schema.is_mutable)


# Autograd

set_grad_enabled = _C._set_grad_enabled  # `no_grad` would cost as much as a small kernel
forward_grad_enabled = forward_ad._set_fwd_grad_enabled
retains_graph = _C._autograd._get_current_graph_task_keep_graph  # of the running backward pass
current_pass, current_node = _C._current_graph_task_id, _C._current_autograd_node
will_run_node = _C._will_engine_execute_node
queue_callback = torch.autograd.Variable._execution_engine.queue_callback
backward_hooks_of = attrgetter("_backward_hooks")


def autograd_function(
    name: str, methods: dict[str, Any], under_transform: bool
) -> Callable[..., Any]:
    """Returns the `apply` of a new autograd function, without the Python in `Function.apply`.

    Under a transform it is differentiated one level at a time, as PyTorch's own operators are.
    """
    if not under_transform:
        return super(Function, type(name, (Function,), methods)).apply
    made: Any = type(name, (_SingleLevelFunction,), methods)
    return partial(_at_one_level, made.apply)


def _at_one_level(apply: Callable[..., Any], *arguments: Any) -> Any:
    with enable_single_level_autograd_function():
        return apply(*arguments)


# Training


def is_replicated(module: torch.nn.Module, parameters: list[torch.Tensor]) -> bool:
    """Whether FSDP, or the running DistributedDataParallel, manages these parameters."""
    wrapper = torch.nn.parallel.DistributedDataParallel._get_active_ddp_module()
    wrapped = map(id, wrapper._module_parameters if wrapper else ())
    is_wrapped = not set(map(id, parameters)).isdisjoint(wrapped)
    return is_wrapped or bool(getattr(module, "_is_fsdp_managed_module", False))


def has_scaled(scaler: Any) -> bool:
    return getattr(scaler, "_scale", None) is not None


def overflows_of(scaler: Any, optimizer: object) -> dict[torch.device, torch.Tensor]:
    """Returns the per-device overflow flags that make `scaler.update` lower the scale."""
    flags: dict[Any, Any] = scaler._per_optimizer_states[id(optimizer)]["found_inf_per_device"]
    return flags


# torch.compile


def allow_in_place(operator: Any, in_place: Any, condition: Callable[[Any], bool]) -> None:
    """Lets Inductor call `in_place` wherever nothing reads the first operand afterwards."""
    from torch._inductor.fx_passes.reinplace import InplaceableOp, inplaceable_ops

    if torch.__version__ >= (2, 13):  # in 2.9, Inductor cannot lower our in-place operators
        inplaceable_ops[operator] = InplaceableOp(in_place, 0, condition)


def aot_autograd(**compilers: Any) -> Any:
    from torch._dynamo.backends.common import aot_autograd

    return aot_autograd(**compilers)


def boxed(function: Any) -> Any:
    """Tells AOTAutograd that `function` takes its arguments in a list, which it may empty."""
    function._boxed_call = True
    return function


def donate_no_buffers() -> None:
    """Turns off buffer donation. Call this while a backward graph is being compiled.

    With donated buffers, AOTAutograd later refuses `retain_graph`.
    """
    torch._guards.TracingContext.get().fw_metadata.bw_donated_idxs = []


def is_data_attribute(node: torch.fx.Node) -> bool:
    """Whether a node of Dynamo's graph stands for `tensor.data`."""
    return node.target is _C._autograd._get_data_attr


def is_data_assignment(node: torch.fx.Node) -> bool:
    """Whether a node of Dynamo's graph stands for `tensor.data = other`, in either of its forms."""
    return _name_of(node) == "shallow_copy_data_" or any(map(lowers_version, node.users))


def lowers_version(node: torch.fx.Node) -> bool:
    """Whether a node lowers a version counter, as after `set_` in the older form of `.data =`."""
    return _name_of(node) == "_lower_version_count_by_1"


def is_autograd_function(node: torch.fx.Node) -> bool:
    """Whether a node calls a custom `autograd.Function`.

    The first arguments of such a node are the forward and backward graphs.
    """
    return _name_of(node) == "autograd_function_apply"


def _name_of(node: torch.fx.Node) -> str:
    return getattr(node.target, "__name__", "")
