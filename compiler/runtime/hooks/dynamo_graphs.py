"""Hooks that remember, for each module that Inductor generates, the user's variables and lines in Dynamo's graph.

Dynamo traces in every process, so this also works when Inductor reads the module from its disk cache.
"""

import contextlib
import re
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from cachetools import LRUCache

from tritonkit.compiler.runtime.patching import SharedContext, hook_function, patch_on_import

_MAX_GRAPHS = 4096
_CLOSURE_CELL = re.compile(r"(.*)\.__closure__\[(\d+)\]\.cell_contents")
_NAME_REWRITES = (
    (r".*\.__globals__\['(\w+)'\]|G\['__import_\w+'\]\.(\w+)|[LG]\['(\w+)'\]", r"\1\2\3"),
    (r"\._(?:modules|parameters|buffers)\['(\w+)'\]", r".\1"),
)
_INDEXING_TARGET = re.compile(r"[gs]etitem|index|gather|scatter|embedding|take|nll_loss|cross_entropy")


class GraphInput(NamedTuple):
    name: str  # As the user's code spells it.
    stack_traces: dict[str, str]  # That of each node that uses it, by node name.


class GraphSummary(NamedTuple):
    inputs: list[GraphInput]
    stack_traces: dict[str, str]  # By node name.
    indexing_nodes: set[str]
    calls: dict[
        str, list[tuple[str, str]]
    ]  # By node name: the function and stack trace of it and its subgraphs' calls.


class _ThreadState(threading.local):
    summary: GraphSummary | None = None  # Of the graph that is being compiled.


_state = _ThreadState()
graph_summaries = LRUCache[str, GraphSummary](_MAX_GRAPHS)
"""Keyed by the path of a generated module."""


def _get_variable_name(placeholder: Any, output_graph: Any) -> str:
    """Return the user's name for a graph input whose source is an expression such as `L['self']._parameters['w']`."""
    if not (source := getattr(placeholder.meta.get("grapharg"), "source", None)):
        return str(placeholder.name)
    name: str = source.name() if callable(source.name) else source.name
    if cell := _CLOSURE_CELL.match(name):
        function = eval(cell[1], {"L": output_graph.local_scope, "G": output_graph.global_scope})
        name = function.__code__.co_freevars[int(cell[2])] + name[cell.end() :]
    for pattern, replacement in _NAME_REWRITES:
        name = re.sub(pattern, replacement, name)
    return name


def _iterate_subgraph_nodes(module: Any, call: Any) -> Iterator[Any]:
    """Yield the nodes of the subgraphs that `call` receives, such as a `score_mod`."""
    for argument in call.all_input_nodes:
        subgraph = getattr(getattr(module, argument.target, None), "graph", None) if argument.op == "get_attr" else None
        yield from subgraph.nodes if subgraph else ()


def _find_stack_trace(module: Any, user: Any, placeholder: Any) -> str:
    """Return the stack trace of `user`, or that of the use of `placeholder` in its subgraph."""
    for node in _iterate_subgraph_nodes(module, user):
        if node.op == "placeholder" and node.name == placeholder.name and node.users:
            return next(iter(node.users)).stack_trace or ""
    return user.stack_trace or ""


def _list_calls(module: Any, call: Any) -> list[tuple[str, str]]:
    return [
        (getattr(node.target, "__name__", str(node.target)), node.stack_trace or "")
        for node in (*_iterate_subgraph_nodes(module, call), call)
        if node.op.startswith("call_")
    ]


def _summarize_graph(output_graph: Any, module: Any) -> GraphSummary:
    inputs = [
        GraphInput(
            _get_variable_name(node, output_graph),
            {user.name: _find_stack_trace(module, user, node) for user in node.users},
        )
        for node in module.graph.find_nodes(op="placeholder")
    ]
    calls = [node for node in module.graph.nodes if node.op.startswith("call_")]
    indexing_nodes = {
        node.name for node in calls if len(node.all_input_nodes) > 1 and _INDEXING_TARGET.search(str(node.target))
    }
    stack_traces = {node.name: node.stack_trace or "" for node in calls}
    return GraphSummary(inputs, stack_traces, indexing_nodes, {node.name: _list_calls(module, node) for node in calls})


def _compile_graph(original: Callable[..., Any], output_graph: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    outer_summary, _state.summary = _state.summary, None
    with contextlib.suppress(Exception):  # Without a summary, findings use the lines that Inductor itself records.
        _state.summary = _summarize_graph(output_graph, module)
    try:
        return original(output_graph, module, *args, **kwargs)
    finally:
        _state.summary = outer_summary


def _load_module(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    module = original(*args, **kwargs)
    if _state.summary and hasattr(module, "call"):
        graph_summaries[module.__file__] = _state.summary
    return module


@SharedContext
@contextlib.contextmanager
def dynamo_graph_hooks() -> Iterator[None]:
    with (
        patch_on_import(
            "torch._dynamo.output_graph",
            lambda module: hook_function(module.OutputGraph, "call_user_compiler", _compile_graph),
        ),
        patch_on_import(
            "torch._inductor.codecache",
            lambda module: hook_function(module.PyCodeCache, "load_by_key_path", _load_module),
        ),
    ):
        yield
