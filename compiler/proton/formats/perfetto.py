"""Renders timelines in the Trace Event format, which Perfetto opens. Each SM is a process, and each warp a thread."""

import json
from collections.abc import Sequence
from typing import Any

from tritonkit.compiler.proton.results import KernelProfile, get_earliest_start


def render_trace(kernels: Sequence[KernelProfile]) -> str:
    origin = get_earliest_start(kernels)
    events: list[dict[str, Any]] = []
    thread_ids: dict[tuple[int, int, int, int], int] = {}
    for kernel_index, kernel in enumerate(kernels):
        for scope, sm, program, warp, start, duration in sorted(
            kernel.timeline.tolist(), key=lambda entry: (entry[4], -entry[5], entry[0])
        ):
            thread_id = thread_ids.setdefault((sm, kernel_index, program, warp), len(thread_ids) + (1 << 16))
            name = kernel.scopes[scope].name
            times = {"ts": (start - origin) / 1e3, "dur": duration / 1e3}
            events.append({"ph": "X", "name": name, "cat": kernel.name, "pid": sm + 1, "tid": thread_id, **times})
    for sm in {key[0] for key in thread_ids}:
        events.append({"ph": "M", "name": "process_name", "pid": sm + 1, "args": {"name": f"SM {sm}"}})
    for (sm, kernel_index, program, warp), thread_id in thread_ids.items():
        name = f"{kernels[kernel_index].name} program {program} warp {warp}"
        events.append({"ph": "M", "name": "thread_name", "pid": sm + 1, "tid": thread_id, "args": {"name": name}})
    return json.dumps({"displayTimeUnit": "ns", "traceEvents": events}, separators=(",", ":"))
