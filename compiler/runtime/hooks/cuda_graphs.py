"""Hooks that tell a tool about the capture and the replays of CUDA graphs.

A replay runs no host code for its kernels, so a tool can only act on a launch while it is captured. A replay of
launches that the active tool has not instrumented is reported as unchecked.
"""

import contextlib
import functools
import gc
import traceback
import weakref
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch

from tritonkit.compiler.errors import UnsupportedKernel
from tritonkit.compiler.runtime.hooks.launch import is_bypassed
from tritonkit.compiler.runtime.patching import HandlerStack, SharedContext, hook_function
from tritonkit.compiler.runtime.reentrancy import reentrancy_guard
from tritonkit.compiler.runtime.tool import Tool, active_tools, report_unchecked

_CAPTURED_REASON = "it was captured in a CUDA graph without instrumentation: launch it outside the graph too"
_CAPTURED_EARLIER_REASON = (
    "it was captured before tritonkit began, and may launch Triton kernels: run that work eagerly too"
)


@dataclass(eq=False)
class CapturedGraph:
    """A graph that was captured under a tool. It lives as long as torch's graph, and so can outlive the tool."""

    pool: Hashable  # The id of the memory pool that it shares with other graphs, or None.
    is_from_inductor: bool
    replay_count: int = 0
    kernel_tools: dict[str, set[type]] = field(default_factory=dict)
    """For each captured kernel, the classes of the tools that were active at its launches."""
    end_callbacks: list[Callable[[], None]] = field(default_factory=list)  # Called when the capture has succeeded.
    cleanup: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)  # Closed however the capture ends.


replay_handlers = HandlerStack[Callable[[CapturedGraph], contextlib.AbstractContextManager[None]]]()
"""A tool that handles captured launches registers a function whose context is entered around each replay."""

_captured_graphs: WeakKeyDictionary[Any, CapturedGraph] = WeakKeyDictionary()  # Keyed by torch's graph.
open_captures: list[CapturedGraph] = []


def require_no_graph_capture() -> None:
    if torch._C._cuda_isCurrentStreamCapturing():
        raise UnsupportedKernel(_CAPTURED_REASON)


def get_capturing_graph() -> CapturedGraph | None:
    """Return the graph that is capturing the current stream. If several threads are capturing, it is unknown."""
    return open_captures[0] if len(open_captures) == 1 and torch._C._cuda_isCurrentStreamCapturing() else None


def list_shared_pools() -> set[Hashable]:
    return {graph.pool for graph in _captured_graphs.values()}


def record_if_captured(kernel_name: str, tool: Tool | None) -> None:
    """Record that `tool` received a launch of `kernel_name`, or with None that it ran the original kernel."""
    if open_captures and torch._C._cuda_isCurrentStreamCapturing():
        for graph in open_captures:
            graph.kernel_tools.setdefault(kernel_name, set()).add(type(tool))


@SharedContext
@contextlib.contextmanager
def _paused_collector() -> Iterator[None]:
    """A tool's allocations would start collections, and destroying another graph invalidates an open capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _begin_recapture(graph_reference: weakref.ref[Any], /, *args: Any, **kwargs: Any) -> None:
    """Begin another capture of a graph, and drop the record of its previous one even if no tool is active."""
    graph: Any = graph_reference()
    previous = _captured_graphs.get(graph)
    type(graph).capture_begin(graph, *args, **kwargs)
    if _captured_graphs.get(graph) is previous:
        _captured_graphs.pop(graph, None)


def _begin_capture(original: Callable[..., None], graph: Any, *args: Any, **kwargs: Any) -> None:
    original(graph, *args, **kwargs)
    _captured_graphs.pop(graph, None)
    if not is_bypassed():
        pool, frames = args[0] if args else kwargs.get("pool"), traceback.walk_stack(None)
        is_from_inductor = any(
            frame.f_globals.get("__name__") == "torch._inductor.cudagraph_trees" for frame, _ in frames
        )
        _captured_graphs[graph] = captured = CapturedGraph(getattr(pool, "id", pool), is_from_inductor)
        open_captures.append(captured)
        captured.cleanup.enter_context(_paused_collector)
        graph.capture_begin = functools.partial(_begin_recapture, weakref.ref(graph))  # It outlives the class's hook.


def _end_capture(original: Callable[..., None], graph: Any) -> None:
    if (captured := _captured_graphs.get(graph)) in open_captures:
        open_captures.remove(captured)
    with captured.cleanup if captured else contextlib.nullcontext():
        original(graph)
    while captured and captured.end_callbacks:
        with reentrancy_guard:
            captured.end_callbacks.pop()()


def _replay_graph(original: Callable[..., None], graph: Any) -> None:
    if is_bypassed():
        return original(graph)
    if not (captured := _captured_graphs.get(graph)):
        report_unchecked("a CUDA graph", _CAPTURED_EARLIER_REASON)
        return original(graph)
    handler, tool_classes = replay_handlers.current, {type(active_tools.current)}
    for kernel_name, capture_classes in captured.kernel_tools.items():
        if not handler or capture_classes != tool_classes:
            report_unchecked(kernel_name, _CAPTURED_REASON)
    captured.replay_count += 1
    with handler(captured) if handler else contextlib.nullcontext():
        return original(graph)


def _abandon_open_captures() -> None:
    """Mark the graphs that are still capturing, since their remaining launches will reach no tool."""
    while open_captures:
        with (captured := open_captures.pop()).cleanup:
            captured.kernel_tools["a CUDA graph"] = {type(None)}


@contextlib.contextmanager
def hook_graph_class(graph_class: type) -> Iterator[None]:
    # A script may have bound `graph.replay` before the hook was installed. That method still calls the base class's.
    replay_owner = next(base for base in reversed(graph_class.__mro__) if "replay" in vars(base))
    with (
        hook_function(graph_class, "capture_begin", _begin_capture),
        hook_function(graph_class, "capture_end", _end_capture),
        hook_function(replay_owner, "replay", _replay_graph),
    ):
        yield


@SharedContext
@contextlib.contextmanager
def graph_hooks() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for graph_class in filter(None, [torch.cuda.CUDAGraph, getattr(torch.accelerator, "Graph", None)]):
            stack.enter_context(hook_graph_class(graph_class))
        stack.callback(_abandon_open_captures)
        yield
