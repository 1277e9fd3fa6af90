"""`pytest --tritonkit-check`. Pytest loads this plugin in every run, so slow imports are deferred."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any

import pytest

from tritonkit.compiler.errors import TritonkitError
from tritonkit.compiler.findings.report import Report
from tritonkit.compiler.findings.text import render_report
from tritonkit.tools.checker.options import CheckOptions
from tritonkit.tools.checker.output import print_diagnostic
from tritonkit.tools.checker.sarif_file import SarifFile

_FLAG_PREFIX, _PLUGIN_NAME = "tritonkit_", "tritonkit-check"
_REPORT_ATTRIBUTE = "tritonkit"
"""The name under which pytest's reports and pytest-xdist's worker output hold a report's JSON."""

if TYPE_CHECKING:
    from tritonkit.tools.checker.session import CheckSession


def pytest_addoption(parser: pytest.Parser) -> None:
    add_option = parser.getgroup("tritonkit").addoption
    add_option(
        "--tritonkit-check", action="store_true", help="check every Triton launch, and fail a test that has an error"
    )
    CheckOptions.add_flags(add_option, _FLAG_PREFIX)
    add_option(
        "--tritonkit-allow-unchecked",
        action="store_true",
        help="do not fail a run that launched no kernel or has unchecked items",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Open the check before any `conftest.py`, which may import a library that queries the device."""
    _open_check(early_config, early_config.known_args_namespace)


def pytest_configure(config: pytest.Config) -> None:
    """Open the check if it is a `conftest.py` that loads this plugin or sets its option."""
    _open_check(config, config.option)


def _open_check(config: pytest.Config, options: argparse.Namespace) -> None:
    if not options.tritonkit_check or config.pluginmanager.has_plugin(_PLUGIN_NAME):
        return
    from tritonkit.tools.checker.settings import Settings

    stack = contextlib.ExitStack()
    config.add_cleanup(stack.close)
    try:
        check_options = CheckOptions.from_flags(options, _FLAG_PREFIX)
        settings, is_worker = Settings.from_options(check_options), "PYTEST_XDIST_WORKER" in os.environ
        sarif_file = SarifFile(
            None if is_worker else check_options.sarif, show_predictions=check_options.show_predictions
        )
        from tritonkit.tools.checker.session import open_session  # Import only after the Triton version check.

        check_session = stack.enter_context(open_session(settings, _print_report))
    except TritonkitError as error:
        raise pytest.UsageError(f"tritonkit: {error}") from None
    config.pluginmanager.register(_CheckPlugin(check_session, stack.close, config, sarif_file), _PLUGIN_NAME)


def _print_report(report: Report, status: int) -> int:
    """Print `report` and return the exit status, when a test calls `os._exit` or `os.exec*`."""
    from tritonkit.tools.cli.usage import get_exit_status

    print_diagnostic(render_report(report, show_predictions=True))
    return get_exit_status(report) or status


class _CheckPlugin:
    """Attaches findings to pytest's next report, which also transfers them from pytest-xdist's workers.

    That is the report of the current phase, or of a subtest, which pytest creates during the call phase.
    """

    def __init__(
        self,
        check_session: CheckSession,
        close_session: Callable[[], None],
        config: pytest.Config,
        sarif_file: SarifFile,
    ) -> None:
        self._check_session, self._close_session, self._config = check_session, close_session, config
        self._sarif_file = sarif_file
        self._pending_report, self._total_report = Report(), Report()
        check_session.sinks.append(self._pending_report)

    def pytest_configure(self, config: pytest.Config) -> None:
        """In pytest-xdist's controller, close the check before the workers start. Each of them opens its own."""
        if config.getoption("dist", "no") != "no" and not hasattr(config, "workerinput"):
            self._close_session()

    def _take_pending_report(self) -> Report:
        self._check_session.flush_diagnostics()
        return self._pending_report.take_contents()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self) -> Generator[None, Any, Any]:
        report = yield
        check_report = self._take_pending_report()
        if check_report.launches or check_report.findings or check_report.unchecked:
            setattr(report, _REPORT_ATTRIBUTE, check_report.to_json())
        if check_report.errors and report.failed:
            report.sections.append(("tritonkit", self._render_report(check_report)))
        elif check_report.errors:
            # The first line is pytest's summary of the failure, so it must be an error's.
            report.outcome, report.longrepr = "failed", render_report(check_report, omit_predictions=True)
            vars(report).pop("wasxfail", None)
        return report

    pytest_make_collect_report = pytest_runtest_makereport

    def _merge_report(self, text: str | None) -> None:
        if text:
            self._total_report.merge_document(json.loads(text))

    def pytest_runtest_logreport(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        self._merge_report(getattr(report, _REPORT_ATTRIBUTE, None))

    pytest_collectreport = pytest_runtest_logreport

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._merge_report(getattr(node, "workeroutput", {}).get(_REPORT_ATTRIBUTE))

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        from tritonkit.tools.cli.usage import EXIT_INCOMPLETE, get_exit_status

        self._check_session.close()
        remaining_json = self._take_pending_report().to_json()
        if hasattr(self._config, "workeroutput"):
            self._config.workeroutput[_REPORT_ATTRIBUTE] = remaining_json
            return
        self._merge_report(remaining_json)
        status, options = get_exit_status(self._total_report), self._config.option
        is_allowed = status == EXIT_INCOMPLETE and (options.tritonkit_allow_unchecked or options.collectonly)
        if session.exitstatus == pytest.ExitCode.OK and not is_allowed:
            session.exitstatus = status
        try:
            self._sarif_file.write(self._total_report)
        except TritonkitError as error:
            print_diagnostic(f"tritonkit: {error}")
            session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.section("tritonkit")
        terminalreporter.write_line(self._render_report(self._total_report))

    def _render_report(self, report: Report) -> str:
        show_predictions = self._config.option.tritonkit_show_predictions
        return render_report(
            report, show_predictions=show_predictions, predictions_option="--tritonkit-show-predictions"
        )
