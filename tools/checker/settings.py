"""The settings of a check session, which child processes receive as JSON."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Iterable
from dataclasses import dataclass, field

from tritonkit.compiler.compat.targets import get_target_by_name
from tritonkit.compiler.compat.versions import require_supported_version
from tritonkit.compiler.consan import options as consan
from tritonkit.compiler.findings.suppressions import SuppressionRule, match_kinds, read_rules
from tritonkit.compiler.gsan import options as gsan
from tritonkit.tools.checker.options import CheckOptions


def _split_patterns(patterns: str | Iterable[str]) -> tuple[str, ...]:
    return tuple(pattern.strip() for pattern in (patterns.split(",") if isinstance(patterns, str) else patterns))


@dataclass(frozen=True)
class Settings:
    target: str | None = None
    gsan: gsan.Options = field(default_factory=gsan.Options)
    consan: consan.Options = field(default_factory=consan.Options)
    use_gpu: bool = True
    predict_overflow: bool = True
    kernels: tuple[str, ...] = ("*",)
    error_kinds: tuple[str, ...] = ()  # The kinds whose warnings are reported as errors.
    suppressions: tuple[SuppressionRule, ...] = ()
    save: str | None = None  # The absolute path of the directory for saved launches.
    one_candidate: bool = False

    @staticmethod
    def from_options(options: CheckOptions) -> Settings:
        """Validate `options` and the Triton version, and read the suppression file. This does not import torch."""
        settings = Settings(
            options.target and get_target_by_name(options.target).name,
            gsan.Options(check_values=options.check_values, merge_shadow_updates=options.merge_shadow_updates),
            consan.Options(options.skip_alias_matrix),
            predict_overflow=options.predict_overflow,
            kernels=("*",) if options.kernels is None else _split_patterns(options.kernels),
            error_kinds=tuple(
                kind for pattern in _split_patterns(options.error or ()) for kind in match_kinds(pattern, "--error")
            ),
            suppressions=read_rules(os.fspath(options.suppressions)) if options.suppressions else (),
            one_candidate=options.one_candidate,
            save=os.path.abspath(options.save) if options.save else None,
        )
        require_supported_version()
        return settings

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @staticmethod
    def from_json(text: str) -> Settings:
        fields = json.loads(text)
        fields |= {"gsan": gsan.Options(**fields["gsan"]), "consan": consan.Options(**fields["consan"])}
        return Settings(**fields | {"suppressions": tuple(SuppressionRule(*rule) for rule in fields["suppressions"])})
