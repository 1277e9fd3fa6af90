"""Decodes MLIR locations into source lines."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from tritonkit.compiler.ir.nodes import Module
from tritonkit.compiler.ir.syntax import STRING, unquote

_LOCATION_COMPONENT = re.compile(rf"({STRING})(?::(\d+))?|(#\w+)")


class SourceLine(NamedTuple):
    file: str
    line: int


def get_source_lines(module: Module, location: str) -> list[SourceLine]:
    """Return the source lines of the call stack in `location`, innermost call first."""
    return [each for each in _iterate_components(module, location) if isinstance(each, SourceLine)]


def _iterate_components(module: Module, location: str) -> Iterator[str | SourceLine]:
    for text, line, alias in _LOCATION_COMPONENT.findall(location):
        if alias:
            yield from _iterate_components(module, module.aliases.get(alias, ""))
        else:
            yield SourceLine(unquote(text), int(line)) if line else unquote(text)


def get_source_frames(module: Module, location: str) -> list[tuple[SourceLine, tuple[str, ...]]]:
    """Return each source line of `location`, innermost call first, with the variables that it assigns."""
    frames, names = [], dict[str, bool]()
    for component in _iterate_components(module, location):
        if isinstance(component, SourceLine):
            frames.append((component, tuple(names)))
            names.clear()
        else:
            names[component] = True
    return frames


def get_variable_name(module: Module, location: str) -> str | None:
    """Return the name of the source variable that the op at `location` assigns, or None."""
    return next((each for each in _iterate_components(module, location) if each and isinstance(each, str)), None)
