"""Lexical helpers for MLIR text: brackets, lists and string literals."""

import functools
import re

from tritonkit.compiler.errors import MalformedIR

STRING = r'"(?:[^"\\]|\\.)*"'
_STRUCTURAL_TOKEN = re.compile(STRING + r"|->|[<>()\[\]{},]")
_ESCAPE = re.compile(rb"\\([0-9A-Fa-f]{2}|.)")
_NEEDS_ESCAPE = re.compile(rb'[^ -~]|["\\]')
_OPENING_BRACKETS, _CLOSING_BRACKETS = frozenset("<([{"), frozenset(">)]}")


def find_closing_bracket(text: str, start: int) -> int:
    """Return the index of the bracket that closes the one at `text[start]`."""
    depth = 0
    for token in _STRUCTURAL_TOKEN.finditer(text, start):
        depth += (token[0] in _OPENING_BRACKETS) - (token[0] in _CLOSING_BRACKETS)
        if depth == 0:
            return token.start()
    raise MalformedIR(f"unclosed bracket in {text[start : start + 60]!r}")


def split_top_level(text: str) -> list[str]:
    """Split `text` at the commas that are outside all brackets and string literals."""
    items, depth, start = [], 0, 0
    for token in _STRUCTURAL_TOKEN.finditer(text):
        depth += (token[0] in _OPENING_BRACKETS) - (token[0] in _CLOSING_BRACKETS)
        if depth == 0 and token[0] == ",":
            items.append(text[start : token.start()].strip())
            start = token.end()
    last = text[start:].strip()
    return [*items, last] if last else items


def parse_dictionary(text: str) -> dict[str, str]:
    """Parse `a = 1, b` into `{"a": "1", "b": ""}`. Values remain text, so that they print unchanged."""
    return _parse_entries(text).copy()


@functools.lru_cache(maxsize=1024)
def _parse_entries(text: str) -> dict[str, str]:
    entries = (item.partition(" = ") for item in split_top_level(text))
    return {key.strip('"'): value for key, _, value in entries}


def format_dictionary(entries: dict[str, str]) -> str:
    def format_entry(key: str, value: str) -> str:
        name = key if re.fullmatch(r"[A-Za-z_][\w.$]*", key) else f'"{key}"'
        return f"{name} = {value}" if value else name

    return ", ".join(format_entry(key, value) for key, value in entries.items())


def unquote(literal: str) -> str:
    def decode_escape(escape: re.Match[bytes]) -> bytes:
        code = escape[1]
        return bytes.fromhex(code.decode()) if len(code) == 2 else {b"n": b"\n", b"t": b"\t"}.get(code, code)

    return _ESCAPE.sub(decode_escape, literal[1:-1].encode()).decode(errors="surrogateescape")


def quote(text: str) -> str:
    escaped = _NEEDS_ESCAPE.sub(lambda match: b"\\%02X" % match[0][0], text.encode(errors="surrogateescape"))
    return f'"{escaped.decode()}"'
