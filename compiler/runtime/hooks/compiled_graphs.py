"""The hook that passes each call of a graph that Inductor generated to a handler, which may start its launches."""

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Protocol

import torch

from tritonkit.compiler.runtime.hooks.cuda_graphs import open_captures
from tritonkit.compiler.runtime.hooks.launch import is_bypassed
from tritonkit.compiler.runtime.memory_pools import pool_state
from tritonkit.compiler.runtime.native_launcher import has_launch_hooks
from tritonkit.compiler.runtime.patching import HandlerStack, SharedContext, hook_function, patch_on_import
from tritonkit.compiler.runtime.reentrancy import disable_dynamo

type GraphCallHandler = Callable[[Hashable, list[Any], Callable[[], Any]], Any]
"""Takes a graph's key, its inputs, and a function that runs it and may clear those inputs. Returns its outputs."""


class LaunchInterceptor(Protocol):
    def try_launch(self, tuner: Any, args: tuple[Any, ...], stream: int) -> bool:
        """Do the work of Inductor's `tuner.run(*args, stream=stream)` and return True, or else return False."""


class _ThreadState(threading.local):
    interceptor: LaunchInterceptor | None = None  # A handler sets this while it runs a graph.


graph_call_state, _handlers = _ThreadState(), HandlerStack[GraphCallHandler]()


def _is_plain_call(graph: Any) -> bool:
    """Return whether the call runs the generated Python code, and nothing but the tool observes or captures it."""
    options = graph.fx_kwargs
    if options.get("cudagraphs") or options.get("cpp_wrapper") or open_captures or pool_state.pool:
        return False
    has_observer = torch._C._len_torch_dispatch_stack() != 1 or torch.autograd.profiler._is_profiler_enabled
    return not (has_observer or has_launch_hooks() or is_bypassed() or graph_call_state.interceptor)


@disable_dynamo
def _call_graph(original: Callable[..., Any], graph: Any, inputs: list[Any]) -> Any:
    if (handler := _handlers.current) and _is_plain_call(graph):
        return handler(graph.current_callable, inputs, functools.partial(original, graph, inputs))
    return original(graph, inputs)


@SharedContext
def _graph_call_hook() -> contextlib.AbstractContextManager[None]:
    return patch_on_import(
        "torch._inductor.output_code", lambda module: hook_function(module.CompiledFxGraph, "__call__", _call_graph)
    )


@contextlib.contextmanager
def intercept_graph_calls(handler: GraphCallHandler) -> Iterator[None]:
    with _handlers.register(handler), _graph_call_hook:
        yield
