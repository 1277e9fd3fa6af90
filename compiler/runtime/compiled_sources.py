"""Rewrites a finding under `torch.compile` so that it names the user's files and variables, not generated ones.

Inductor generates a module for each kernel, and a *wrapper*: a module whose `call` allocates buffers and runs kernels.
"""

import ast
import bisect
import contextlib
import inspect
import linecache
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from triton.runtime.jit import JITFunction

from tritonkit.compiler.findings.records import Access, Finding, Frame, LaunchRecord
from tritonkit.compiler.findings.stacks import is_library_file
from tritonkit.compiler.runtime.hooks.dynamo_graphs import GraphInput, graph_summaries

_TRACE_FRAME = re.compile(r'File "(.+)", line (\d+), in (.+)')
_SOURCE_NODES = re.compile(r"# Topologically Sorted Source Nodes: \[(.*?)\]")
_GRAPH_INPUTS = re.compile(r"def call\((?:self, )?args\):\s+(.*) = args")
_INPUT_NAME = re.compile(r"arg(\d+)_1|primals_(\d+)")  # The first counts from 0, and the second from 1.
_FUNCTION_NAME = re.compile(r"def (\w+)\(")
_TORCH_FUNCTIONS = {
    "add": "i?add",
    "subtract": "[ir]?sub(tract)?",
    "multiply": "i?mul(tiply)?|square|pow",
    "divide": "i?(true|floor)?_?div(ide)?|reciprocal|normalize",
    "remainder": "i?f?mod|remainder",
    "convert": "to|type|type_as|half|bfloat16",
    "reduction": "sum|mean|prod|(linalg_vector_)?norm",
    "dot": "matmul|b?mm|addmm|linear|einsum",
}
"""For the `op` of an access, a pattern of the functions that compile to it. A math function keeps its own name."""
_COMPOSITE_FUNCTIONS = r"\w*(softmax|norm|loss|entropy|similarity|attention)\w*|logsumexp|var|std|gelu|silu|softplus"
_MAX_CANDIDATE_LINES = 3
_STALE_SOURCE_ERRORS = (OSError, SyntaxError, LookupError, StopIteration)  # A source file was edited or deleted.


def _get_line_maps() -> dict[str, Any]:
    """Return the lines at which each wrapper's statements start, and their stack traces, by path."""
    codecache = sys.modules.get("torch._inductor.codecache")
    return getattr(getattr(codecache, "PyCodeCache", None), "linemaps", {})


def _parse_stack_trace(text: str) -> list[Frame]:
    """Return the user's frames in the formatted stack trace `text`, innermost first."""
    frames = (Frame(file, int(line), function) for file, line, function in reversed(_TRACE_FRAME.findall(text)))
    return [frame for frame in frames if not is_library_file(frame.file)]


def _find_user_frames(file: str | None, line: int | None) -> list[Frame]:
    """Return the user's frames that produced `line` of `file`, if that is a wrapper."""
    start_lines, stack_traces = _get_line_maps().get(file or "") or ((), ())
    index = bisect.bisect_right(start_lines, line or 0)
    return _parse_stack_trace(stack_traces[index - 1] or "") if index else []


def _iterate_user_functions() -> Iterator[JITFunction]:
    """Yield the Triton kernels that Dynamo has traced, and the functions that they may call."""
    module = sys.modules.get("torch._higher_order_ops.triton_kernel_wrap")
    worklist, seen_ids = list(module.kernel_side_table.id_to_kernel.values()) if module else [], set()
    for function in worklist:
        while not isinstance(function, JITFunction) and hasattr(function, "fn"):  # An autotuner.
            function = function.fn
        if isinstance(function, JITFunction) and id(function) not in seen_ids:
            seen_ids.add(id(function))
            yield function
            worklist += [value for value in function.fn.__globals__.values() if isinstance(value, JITFunction)]


def _find_original_line(file: str, line: int) -> tuple[str, int] | None:
    """Return the user's file and line, if `line` of the generated `file` is in a copy of a `triton.jit` function."""
    lines = linecache.getlines(file)
    definitions = ((index, _FUNCTION_NAME.match(text)) for index, text in reversed(list(enumerate(lines[:line]))))
    start, name = next(((index, match[1]) for index, match in definitions if match), (0, ""))
    copied_text = "".join(lines[start:line]).strip()
    for function in _iterate_user_functions():
        if function.fn.__name__ == name and function.src.startswith(copied_text):
            source_lines, first_line = inspect.getsourcelines(function.fn)
            offset = next(index for index, text in enumerate(source_lines) if text.lstrip().startswith("def "))
            return function.fn.__code__.co_filename, first_line + offset + line - 1 - start
    return None


class _KernelCall:
    """The statement of a wrapper that made `launch`."""

    def __init__(self, launch: LaunchRecord, wrapper: Frame) -> None:
        self._launch, self._wrapper, self._summary = launch, wrapper, graph_summaries.get(wrapper.file)
        self._lines = linecache.getlines(wrapper.file)
        comments = filter(None, map(_SOURCE_NODES.search, reversed(self._lines[: wrapper.line])))
        self._node_names = next((comment[1].split(", ") for comment in comments), [])
        self._variables = dict(zip(launch.tensors, self._iterate_arguments(), strict=False))  # Pointers come first.
        user_names = (function.fn.__name__ for function in _iterate_user_functions())
        self._is_user_kernel = not self._variables or launch.kernel in user_names  # Or else a custom operator's.

    def _iterate_arguments(self) -> Iterator[str]:
        """Yield the wrapper's variable for each argument. That of a view is its base."""
        for call in ast.walk(ast.parse(self._lines[self._wrapper.line - 1].strip())):
            if isinstance(call, ast.Call) and getattr(call.func, "attr", "") == "run":
                for argument in call.args:
                    yield ast.unparse(
                        argument.args[0] if isinstance(argument, ast.Call) and argument.args else argument
                    )

    def _get_graph_input(self, parameter: str | None) -> GraphInput | None:
        name, names = (
            _INPUT_NAME.fullmatch(self._variables.get(parameter or "", "")),
            _GRAPH_INPUTS.search("".join(self._lines)),
        )
        if not (self._summary and name and names) or len(names[1].rstrip(",").split(",")) != len(self._summary.inputs):
            return None  # AOTAutograd has merged or split inputs, or this is the backward graph.
        return self._summary.inputs[int(name[1]) if name[1] else int(name[2]) - 1]

    def rename_parameter(self, parameter: str) -> str:
        """Return the user's variable for `parameter`, or the wrapper's if it is an intermediate result."""
        if self._is_user_kernel:
            return parameter
        graph_input = self._get_graph_input(parameter)
        return graph_input.name if graph_input else self._variables.get(parameter, parameter)

    def find_frames(self, access: Access | None = None) -> list[Frame]:
        """Return the user's frames for the fused operation that makes `access`, or else for the last one."""
        stack_traces = []
        if summary := self._summary:
            graph_input = self._get_graph_input(access.argument if access else None)
            stack_traces += [graph_input.stack_traces.get(name, "") for name in self._node_names if graph_input]
            is_indexing = access and (access.op == "assert" or graph_input)
            names = [name for name in self._node_names if is_indexing and name in summary.indexing_nodes]
            stack_traces += [summary.stack_traces.get(name, "") for name in (*names, *reversed(self._node_names))]
        frames = () if self._is_user_kernel else filter(None, map(_parse_stack_trace, stack_traces))
        return next(iter(frames), []) or _find_user_frames(self._wrapper.file, self._wrapper.line)

    def contains(self, access: Access) -> bool:
        """Return whether `access` is in the module that Inductor generated for this kernel."""
        cache_directory = os.path.dirname(os.path.dirname(self._wrapper.file)) + os.sep
        definition = f"def {self._launch.kernel}("
        return bool(access.file and access.file.startswith(cache_directory)) and any(
            text.startswith(definition) for text in linecache.getlines(access.file or "")
        )

    def _find_arithmetic_lines(self, access: Access) -> list[tuple[str | None, int | None]]:
        """Return the user's lines that call the function which `access` names, or else a composite function.

        Return none if there are too many to list.
        """
        if self._is_user_kernel or not self._summary or access.argument:
            return []
        pattern = _TORCH_FUNCTIONS.get(access.op) or re.escape(access.op.removesuffix("f"))  # `logf` is `log`.
        calls = [call for name in self._node_names for call in self._summary.calls.get(name, ())]

        def find_lines(pattern: str) -> list[tuple[str | None, int | None]]:
            traces = (trace for function, trace in calls if re.fullmatch(pattern, function.rstrip("_")))
            frames = (frame for trace in traces for frame in _parse_stack_trace(trace)[:1])
            return list(dict.fromkeys((frame.file, frame.line) for frame in frames))

        lines = find_lines(pattern) or (find_lines(_COMPOSITE_FUNCTIONS) if access.op != "assert" else [])
        return lines if len(lines) <= _MAX_CANDIDATE_LINES else []

    def rewrite_access(self, access: Access) -> list[Access]:
        """Return `access` at each line of the user that may have generated it."""
        location = _find_original_line(access.file or "", access.line or 0)
        frames = self.find_frames(access) or self.rewrite_launch().stack
        fallback = next(((frame.file, frame.line) for frame in frames), (access.file, access.line))
        locations = [location] if location else self._find_arithmetic_lines(access) or [fallback]
        argument = access.argument and self.rename_parameter(access.argument)
        return [replace(access, file=file, line=line, argument=argument) for file, line in locations]

    def rewrite_message(self, message: str) -> str:
        words = re.split(r"(\w+)", message)
        return "".join(self.rename_parameter(word) if word in self._launch.tensors else word for word in words)

    def _find_allocation(self, parameter: str, allocation: Frame | None) -> Frame | None:
        """Return the user's line that allocated the argument. A wrapper's allocations may bypass torch's dispatcher."""
        if allocation and allocation.file not in _get_line_maps():
            return allocation
        if allocation:
            return next(iter(_find_user_frames(allocation.file, allocation.line)), None)
        prefix = f"{self._variables.get(parameter)} = "
        lines = (
            line for line, text in enumerate(self._lines, 1) if text.lstrip().startswith(prefix) and "buf" in prefix
        )
        return None if self._is_user_kernel else next(iter(_find_user_frames(self._wrapper.file, next(lines, 0))), None)

    def rewrite_launch(self) -> LaunchRecord:
        frames, launch = self.find_frames(), self._launch
        index = launch.stack.index(self._wrapper)
        callees = [frame for frame in launch.stack[:index] if (frame.file, frame.function) != ("<string>", "launcher")]
        callers = [frame for frame in launch.stack[index:] if frame.file != self._wrapper.file]
        if frames and callers and (frames[-1].file, frames[-1].function) == (callers[0].file, callers[0].function):
            del callers[0]  # Dynamo's version of that function, whose only line is its definition.
        tensors = {
            self.rename_parameter(name): replace(tensor, allocation=self._find_allocation(name, tensor.allocation))
            for name, tensor in launch.tensors.items()
        }
        return replace(launch, stack=(*callees, *frames, *callers), tensors=tensors)


def _find_kernel_call(launch: LaunchRecord) -> _KernelCall | None:
    wrapper = next((frame for frame in launch.stack if frame.file in _get_line_maps()), None)
    return _KernelCall(launch, wrapper) if wrapper else None


def _rewrite_finding(finding: Finding) -> Finding:
    launches, accesses, message = list(finding.launches), list(finding.accesses), finding.message
    generated_code = []
    for launch_index, launch in enumerate(finding.launches):
        if call := _find_kernel_call(launch):
            launches[launch_index] = call.rewrite_launch()
            generated = list(filter(call.contains, accesses))
            generated_code += [Frame(access.file or "", access.line or 0, launch.kernel) for access in generated]
            accesses = [new for old in accesses for new in (call.rewrite_access(old) if old in generated else [old])]
            message = call.rewrite_message(message)
    for index, access in enumerate(accesses):  # A torch operation that a wrapper calls.
        for frame in _find_user_frames(access.file, access.line)[:1]:
            accesses[index] = replace(access, file=frame.file, line=frame.line)
    return replace(
        finding,
        message=message,
        accesses=tuple(accesses),
        launches=tuple(launches),
        generated_code=tuple(generated_code),
    )


def map_to_user_sources(finding: Finding) -> Finding:
    """Return `finding` in the terms of the code that `torch.compile` compiled, or unchanged if that is unknown."""
    try:
        return _rewrite_finding(finding) if _get_line_maps() else finding
    except _STALE_SOURCE_ERRORS:
        return finding


def map_access_to_user_source(launch: LaunchRecord, access: Access, message: str) -> tuple[Access, str]:
    """Return an `access` of `launch` and a `message` about it, rewritten as `map_to_user_sources` would."""
    with contextlib.suppress(*_STALE_SOURCE_ERRORS):
        if (call := _find_kernel_call(launch)) and call.contains(access):
            return call.rewrite_access(access)[0], call.rewrite_message(message)
    return access, message
