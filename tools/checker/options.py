"""The options of `check`. Its keywords, its command-line flags and its pytest flags all derive from `CheckOptions`."""

import dataclasses
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Self

from tritonkit.compiler.compat.targets import DEFAULT_TARGET, TARGETS


def _define_option(default: bool | None, help_text: str, metavar: str | None = None) -> Any:
    """Return a field. The flag of a boolean field inverts `default`, and `help_text` describes that flag."""
    return dataclasses.field(default=default, metadata={"help": help_text, "metavar": metavar})


@dataclass(frozen=True)
class CheckOptions:
    target: str | None = _define_option(
        None,
        f"compile for {', '.join(TARGETS)}; runs on the CPU unless that is the GPU's architecture "
        f"(default: the GPU's, or else {DEFAULT_TARGET})",
        "ARCH",
    )
    kernels: str | Iterable[str] | None = _define_option(
        None, "check only the kernels with these names, such as 'attn_*,rms_norm'", "GLOBS"
    )
    error: str | Iterable[str] | None = _define_option(
        None, "report the warnings of these kinds as errors, such as 'uninitialized-read,autotune-*' or '*'", "KINDS"
    )
    sarif: str | os.PathLike[str] | None = _define_option(None, "also write the findings as SARIF", "FILE")  # noqa: RUF009
    suppressions: str | os.PathLike[str] | None = _define_option(None, "a file of known findings to suppress", "FILE")  # noqa: RUF009
    save: str | os.PathLike[str] | None = _define_option(  # noqa: RUF009
        None, "save each launch that produces a new finding, for `tritonkit replay`", "DIR"
    )
    one_candidate: bool = _define_option(False, "check and use only the first autotuning candidate that compiles")
    check_values: bool = _define_option(
        True, "do not test for NaNs, overflows, undefined values, false hints, indices or layouts"
    )
    predict_overflow: bool = _define_option(True, "do not warn of 32-bit offsets that would wrap at larger sizes")
    show_predictions: bool = _define_option(False, "list every predicted overflow, at any growth factor")
    merge_shadow_updates: bool = _define_option(
        True, "give each element its own shadow cell: the same findings, more slowly"
    )
    skip_alias_matrix: bool = _define_option(
        True, "compare each shared access with every buffer: the same findings, more slowly"
    )

    @classmethod
    def add_flags(cls, add_argument: Callable[..., object], prefix: str = "") -> None:
        """Declare a flag for each field through `add_argument`, which is argparse's or pytest's."""
        for field in dataclasses.fields(cls):
            flag = f"--{prefix}{'no_' * (field.default is True)}{field.name}".replace("_", "-")
            keywords = {"metavar": field.metadata["metavar"]}
            if field.default is not None:
                keywords = {"action": "store_false" if field.default else "store_true"}
            add_argument(flag, dest=prefix + field.name, default=field.default, help=field.metadata["help"], **keywords)

    @classmethod
    def from_flags(cls, namespace: object, prefix: str = "") -> Self:
        return cls(**{field.name: getattr(namespace, prefix + field.name) for field in dataclasses.fields(cls)})
