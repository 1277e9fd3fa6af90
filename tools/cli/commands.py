"""The `tritonkit` command."""

import argparse
import contextlib
import functools
import json
import os
import sys
from collections.abc import Sequence
from typing import Protocol

from tritonkit.compiler.compat.targets import get_target_by_name
from tritonkit.compiler.errors import TritonkitError
from tritonkit.compiler.findings.records import Finding, UncheckedItem
from tritonkit.compiler.findings.report import Report
from tritonkit.compiler.findings.text import escape_control_characters, render_report
from tritonkit.compiler.isa.report import IsaReport
from tritonkit.compiler.optimizer.gains import format_gains
from tritonkit.compiler.optimizer.options import Options, Policy
from tritonkit.compiler.performance.diff import compare_reports
from tritonkit.tools.api.profile import profile
from tritonkit.tools.checker.options import CheckOptions
from tritonkit.tools.checker.output import discard_broken_streams, is_regular_path, print_diagnostic, write_report
from tritonkit.tools.checker.sarif_file import SarifFile
from tritonkit.tools.checker.settings import Settings
from tritonkit.tools.cli.isa import record_isa
from tritonkit.tools.cli.optimize import record_gains
from tritonkit.tools.cli.script import Script
from tritonkit.tools.cli.usage import (
    EXIT_FOUND_ERRORS,
    EXIT_INCOMPLETE,
    EXIT_USAGE_ERROR,
    build_parser,
    get_exit_status,
)


class _JsonReport(Protocol):
    def to_json(self) -> str: ...


def _write_json_report(path: str | None, report: _JsonReport) -> None:
    if path:
        write_report(path, report.to_json())


def _write_partial_report(path: str | None, report: _JsonReport) -> None:
    """Write `report` unless `path` is a pipe or a device, whose contents cannot be replaced."""
    if path and is_regular_path(path):
        _write_json_report(path, report)


class _PartialReport(Report):
    """A report that rewrites its file at each new entry, in case the process crashes or is killed."""

    def __init__(self, path: str | None, sarif_file: SarifFile) -> None:
        super().__init__()
        self._path, self._sarif_file = path, sarif_file
        self.add(UncheckedItem("the script", "its process ended before the check finished"))

    def add(self, entry: Finding | UncheckedItem) -> None:
        previous_count = len(self._findings) + len(self._unchecked)
        super().add(entry)
        if len(self._findings) + len(self._unchecked) > previous_count:
            with contextlib.suppress(TritonkitError):  # The final write reports a full disk.
                _write_partial_report(self._path, self)
                self._sarif_file.write_partial(self)


def _require_other_file(path: str | None, flag: str, script: Script) -> None:
    if path and os.path.exists(path) and os.path.exists(script.name) and os.path.samefile(path, script.name):
        raise TritonkitError(f"{flag} names the input itself: choose another file")


def _prepare_report_path(options: argparse.Namespace, script: Script, empty_report: _JsonReport) -> str | None:
    """Validate `--report`, write `empty_report` to it, and return its absolute path."""
    path: str | None = options.report and os.path.abspath(options.report)  # The script may change directory.
    _require_other_file(path, "--report", script)
    # Detect an unwritable path before the script runs, and replace any stale report.
    _write_partial_report(path, empty_report)
    return path


def _run_check(options: argparse.Namespace, script: Script) -> int:
    _require_other_file(options.sarif, "--sarif", script)
    path = _prepare_report_path(options, script, Report())
    if path and options.sarif and os.path.realpath(options.sarif) == os.path.realpath(path):
        raise TritonkitError("--sarif and --report name the same file: choose another")
    sarif_file = SarifFile(options.sarif, show_predictions=options.show_predictions)
    script.prepare_environment()
    settings = Settings.from_options(CheckOptions.from_flags(options))
    from tritonkit.tools.checker.session import open_session  # Import only after the Triton version check.

    finalize_report = functools.partial(
        _finalize_report, path=path, sarif_file=sarif_file, show_predictions=options.show_predictions
    )
    with open_session(settings, finalize_report) as session:
        session.sinks.append(_PartialReport(path, sarif_file))
        status = script.run()
    if not session.report.launches and settings.kernels != Settings.kernels:
        print_diagnostic(f"tritonkit: no launched kernel matches --kernels {','.join(settings.kernels)!r}")
    return finalize_report(session.report, status)


def _run_replay(options: argparse.Namespace, file: Script) -> int:
    if bool(options.names) != bool(options.line) or (options.program and not options.names):
        raise TritonkitError("printing variables needs both --print and --line")
    path = _prepare_report_path(options, file, Report())
    settings = Settings.from_options(CheckOptions(error=options.error))
    from tritonkit.tools.cli.replay import PrintRequest, replay_launch  # Import only after the Triton version check.

    request = options.names and PrintRequest(options.names, options.line[0], options.line[1], options.program)
    return _finalize_report(replay_launch(file.name, settings, request), 0, path=path, show_predictions=True)


def _finalize_report(
    report: Report,
    status: int,
    *,
    path: str | None,
    sarif_file: SarifFile | None = None,
    show_predictions: bool = False,
) -> int:
    """Print `report`, write it to its files, and return the exit status. `status` is the script's own."""
    print_diagnostic(render_report(report, show_predictions=show_predictions))
    try:
        _write_json_report(path, report)
        if sarif_file:
            sarif_file.write(report)
    except TritonkitError as error:
        print_diagnostic(f"tritonkit: {error}")
        return EXIT_FOUND_ERRORS if report.errors else EXIT_USAGE_ERROR
    return get_exit_status(report) or status


class _UnfinishedProfile:
    """The contents of `--report` until the script ends. `tritonkit diff` rejects it."""

    def to_json(self) -> str:
        return json.dumps({"version": 1, "kernels": [], "error": "the script's process ended before the profile"})


def _run_profile(options: argparse.Namespace, script: Script) -> int:
    script.prepare_environment()
    if options.target:
        get_target_by_name(options.target)  # A mistyped name must not replace the previous report.
    path = _prepare_report_path(options, script, _UnfinishedProfile())
    output_directory = os.path.abspath(options.output)
    keywords = ("target", "automatic_scopes", "buffer", "every_program", "warps", "parallel_finalize")
    with profile(output_directory, **{name: getattr(options, name) for name in keywords}) as trace:
        status = script.run()
        print_diagnostic(trace.table())
        _write_json_report(path, trace.report)
    print_diagnostic(escape_control_characters(f"\ntritonkit: open {os.path.join(output_directory, 'profile.html')}"))
    return status


def _run_diff(options: argparse.Namespace, old_report: Script) -> int:
    comparison = compare_reports(old_report.name, options.new_report, options.max_increase)
    print(comparison.text, flush=True)
    return EXIT_FOUND_ERRORS if comparison.regression_count else 0


def _get_optimizer_options(options: argparse.Namespace) -> Options:
    return Options(*(getattr(options, name) for name in Options._fields))


def _run_optimize(options: argparse.Namespace, script: Script) -> int:
    script.prepare_environment()
    with record_gains(_get_optimizer_options(options), Policy(options.background, options.measure)) as listing:
        status = script.run()
    print_diagnostic(format_gains(listing))
    return status


def _run_isa(options: argparse.Namespace, script: Script) -> int:
    report = IsaReport(get_target_by_name(options.target))
    path = _prepare_report_path(options, script, report)
    script.prepare_environment()
    with record_isa(report, _get_optimizer_options(options), should_run=not options.compile_only):
        status = script.run()
    print(report.to_text(), flush=True)
    _write_json_report(path, report)
    return EXIT_INCOMPLETE if report.unread or not report.entries else status


_COMMANDS = {
    "check": _run_check,
    "replay": _run_replay,
    "profile": _run_profile,
    "diff": _run_diff,
    "optimize": _run_optimize,
    "isa": _run_isa,
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    os.chdir(os.environ.pop("BUILD_WORKING_DIRECTORY", "."))  # The directory in which `bazel run` was called.
    try:
        options = build_parser().parse_args(argv)
        # argparse drops a "--" that directly follows the script's name.
        has_separator = argv[len(argv) - len(options.args) - 1] == "--"
        script = Script(options.script, ["--"] * has_separator + options.args, options.is_module)
        status = _COMMANDS[options.command](options, script)
    except TritonkitError as error:
        print_diagnostic(f"tritonkit: {error}")
        return EXIT_USAGE_ERROR
    if status:
        discard_broken_streams()
    return status
