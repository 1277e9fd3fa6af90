"""Hooks that report what custom functions and checkpoints save, receive and return to an `AutogradListener`."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from torch.autograd.function import BackwardCFunction, FunctionCtx
from torch.utils.checkpoint import _CheckpointFrame

from tritonkit.compiler.runtime.patching import (
    HandlerStack,
    SharedContext,
    hook_function,
    replace_attribute,
    wrap_attribute,
)
from tritonkit.compiler.runtime.reentrancy import disable_dynamo, skip_dynamo_frame


class AutogradListener(Protocol):
    def on_save(self, node: Any, tensors: Sequence[Any]) -> None:
        """Handle a call of `save_for_backward` on `node`."""

    def run_backward(self, node: Any, gradients: Sequence[Any], backward: Callable[..., Any]) -> Any:
        """Return `backward(node, *gradients)`, the backward step of a custom function."""

    def on_checkpoint_save(self, inputs: Sequence[Any]) -> None:
        """Handle the `inputs` of a non-reentrant checkpoint that saves them without a node."""

    def wrap_recomputation(self, recompute: Callable[..., None]) -> Callable[..., None]:
        """Return a wrapper of `recompute`, which repeats the non-reentrant checkpoint that starts now."""


_listeners = HandlerStack[AutogradListener]()
_original_save = FunctionCtx.save_for_backward


@disable_dynamo
def _save_for_backward(context: Any, *tensors: Any) -> None:
    _original_save(context, *tensors)
    if (listener := _listeners.current) and isinstance(context, BackwardCFunction):
        listener.on_save(context, tensors)


def _wrap_backward(original: Callable[..., Any]) -> Any:
    """Wrap `original`, which may be the emulated device's hook."""

    @skip_dynamo_frame
    def apply_backward(node: Any, *gradients: Any) -> Any:
        if listener := _listeners.current:
            return listener.run_backward(node, gradients, original)
        return original(node, *gradients)

    return apply_backward


@disable_dynamo
def _create_checkpoint(original: Callable[..., None], frame: Any, recompute: Any, /, *args: Any, **kwargs: Any) -> None:
    listener = _listeners.current
    original(frame, listener.wrap_recomputation(recompute) if listener else recompute, *args, **kwargs)


@disable_dynamo
def _save_checkpoint_inputs(original: Callable[..., None], frame: Any, /, *inputs: Any) -> None:
    original(frame, *inputs)
    if listener := _listeners.current:
        listener.on_checkpoint_save(inputs)


@SharedContext
@contextlib.contextmanager
def _autograd_hooks() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(replace_attribute(FunctionCtx, "save_for_backward", _save_for_backward))
        for name in {"apply", "apply_boxed"} & vars(BackwardCFunction).keys():
            stack.enter_context(wrap_attribute(BackwardCFunction, name, _wrap_backward))
        stack.enter_context(hook_function(_CheckpointFrame, "__init__", _create_checkpoint))
        if hasattr(_CheckpointFrame, "save_inputs"):
            stack.enter_context(hook_function(_CheckpointFrame, "save_inputs", _save_checkpoint_inputs))
        yield


@contextlib.contextmanager
def observe_autograd(listener: AutogradListener) -> Iterator[None]:
    with _listeners.register(listener), _autograd_hooks:
        yield
