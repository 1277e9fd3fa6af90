"""The patch manager. Tools can install hooks from any thread and remove them in any order."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import wrapt

Wrapper = Callable[[Any], Any]
"""Maps the value of an attribute to its replacement."""

_MISSING = object()
_lock = threading.RLock()


def _reset_lock() -> None:
    """Replace the lock in a forked child. Another thread of the parent may have held it at the fork."""
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_reset_lock)


class HandlerStack[Handler]:
    """The handlers that active tools have registered for one hook. `current` is the most recent one."""

    def __init__(self) -> None:
        self.current: Handler | None = None
        self._handlers: dict[object, Handler] = {}

    def __iter__(self) -> Iterator[Handler]:
        return iter(list(self._handlers.values()))

    @contextlib.contextmanager
    def register(self, handler: Handler) -> Iterator[None]:
        token = object()
        with _lock:
            self.current = self._handlers[token] = handler
        try:
            yield
        finally:
            with _lock:
                del self._handlers[token]
                self.current = next(reversed(self._handlers.values()), None)


class SharedContext:
    """A decorator that reference-counts a context manager: the first user enters it and the last user exits it."""

    def __init__(self, create_context: Callable[[], contextlib.AbstractContextManager[object]]) -> None:
        self._create_context, self._stack, self._user_count = create_context, contextlib.ExitStack(), 0

    def __enter__(self) -> None:
        with _lock:
            if not self._user_count:
                self._stack.enter_context(self._create_context())
            self._user_count += 1

    def __exit__(self, *_: object) -> None:
        with _lock:
            self._user_count -= 1
            if not self._user_count:
                self._stack.close()


@dataclass
class _Patch:
    own_value: Any  # `_MISSING` if the owner inherits the attribute or lacks it.
    visible_value: Any
    wrappers: HandlerStack[Wrapper] = field(default_factory=HandlerStack)


_patches: dict[tuple[int, str], _Patch] = {}


def _apply_wrappers(owner: object, name: str) -> None:
    with _lock:
        patch = _patches[id(owner), name]
        if patch.wrappers.current:
            setattr(owner, name, functools.reduce(lambda value, wrap: wrap(value), patch.wrappers, patch.visible_value))
            return
        del _patches[id(owner), name]
        if patch.own_value is _MISSING:
            delattr(owner, name)
        else:
            setattr(owner, name, patch.own_value)


@contextlib.contextmanager
def wrap_attribute(owner: object, name: str, wrap: Wrapper) -> Iterator[None]:
    """Set `owner.name` to `wrap(value)`. Wrappers of one attribute compose, and the last to exit restores it."""
    with contextlib.ExitStack() as stack:
        with _lock:
            original = _Patch(vars(owner).get(name, _MISSING), getattr(owner, name, None))
            stack.enter_context(_patches.setdefault((id(owner), name), original).wrappers.register(wrap))
            _apply_wrappers(owner, name)
        try:
            yield
        finally:
            with _lock:
                stack.close()
                _apply_wrappers(owner, name)


def replace_attribute(owner: object, name: str, value: Any) -> contextlib.AbstractContextManager[None]:
    return wrap_attribute(owner, name, lambda _: value)


def hook_function(owner: object, name: str, hook: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """Route calls of `owner.name` to `hook`, which receives the original function as its first argument."""

    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def call_hook(*args: Any, **kwargs: Any) -> Any:
            return hook(original, *args, **kwargs)

        return call_hook

    return wrap_attribute(owner, name, wrap)


@contextlib.contextmanager
def patch_on_import(
    module_name: str, patch: Callable[[ModuleType], contextlib.AbstractContextManager[object]]
) -> Iterator[None]:
    """Enter `patch(module)` as soon as `module_name` is imported. Importing Inductor eagerly would take seconds."""
    stack, is_open = contextlib.ExitStack(), True

    def apply_patch(module: ModuleType) -> None:
        with _lock:
            if is_open:
                stack.enter_context(patch(sys.modules.get(module_name, module)))

    wrapt.register_post_import_hook(apply_patch, module_name)
    try:
        yield
    finally:
        with _lock:
            is_open = False
            stack.close()


_variables: dict[str, tuple[str | None, HandlerStack[str]]] = {}


@contextlib.contextmanager
def set_environment_variable(name: str, value: str) -> Iterator[None]:
    """Set the variable `name` to `value`. Restore it on exit, unless the script has assigned it in the meantime."""
    with contextlib.ExitStack() as stack:
        with _lock:
            original, values = _variables.setdefault(name, (os.environ.get(name), HandlerStack()))
            previous = os.environ.get(name)
            is_override = previous != (values.current or original)  # The script assigned it after an outer block did.
            stack.enter_context(values.register(value))
            os.environ[name] = value
        try:
            yield
        finally:
            with _lock:
                is_unchanged = os.environ.get(name) == values.current
                stack.close()
                if values.current is None:
                    del _variables[name]
                if is_unchanged:
                    restored = previous if is_override else values.current or original
                    del os.environ[name]
                    os.environ.update({} if restored is None else {name: restored})
