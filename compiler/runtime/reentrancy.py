"""Guards that exclude a tool's own operations from its hooks and from Dynamo."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch._C._dynamo import eval_frame


class _ReentrancyGuard(threading.local):
    """A per-thread, nestable context in which hooks ignore torch operations, launches and synchronization."""

    depth = 0

    def __enter__(self) -> None:
        if not self.depth:
            self._guard = torch._C._DisableTorchDispatch()
            self._guard.__enter__()
        self.depth += 1

    def __exit__(self, *_: object) -> None:
        self.depth -= 1
        if not self.depth:
            self._guard.__exit__(None, None, None)


reentrancy_guard = _ReentrancyGuard()


def disable_dynamo(function: Callable[..., Any]) -> Any:
    """Stop Dynamo from tracing `function` and its callees, without importing Dynamo, which takes seconds."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def skip_dynamo_frame(function: Callable[..., Any]) -> Any:
    """Stop Dynamo from tracing `function` itself. Its callees, which may be the user's, are traced as usual."""
    actions = eval_frame._FrameAction
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(actions.SKIP, actions.DEFAULT))
    return function
