"""Collects the diagnostics of child processes into their parent's report.

Each child appends to its own journal file immediately, so its diagnostics survive if it is killed.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import mmap
import multiprocessing
import os
import re
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import psutil

from tritonkit.compiler.errors import UnsupportedSetup
from tritonkit.compiler.findings.records import Finding, UncheckedItem, parse_entry
from tritonkit.compiler.runtime.hooks.child_processes import hook_child_processes
from tritonkit.tools.checker.settings import Settings

_JOURNAL_DIRECTORY_VARIABLE, _SETTINGS_FILE = "TRITONKIT_JOURNALS", "settings.json"
_FLAGS_FILE = "flags"
"""A memory-mapped file with one byte per flag. Setting a flag works on a full disk, and reading needs no syscall."""
_HAS_ENTRIES, _HAS_LOST_ENTRIES, _HAS_UNHOOKED_CHILD = _FLAG_INDICES = range(3)
LAUNCH_MARKER, _CHECKED_MARKER, _SUPPRESSED_MARKER = "launch", "checked", "suppressed"
_CHILD_PROCESS_LABEL = "a child process"
FAILED_FORK_ITEM = UncheckedItem(
    _CHILD_PROCESS_LABEL,
    "it failed, and could not launch kernels because it was forked after CUDA's initialization: use the spawn method",
)
_MAY_LAUNCH_KERNELS = re.compile(r"python[\d.t]*|pytest|torchrun|\w*sh")
_HELPER_COMMAND = re.compile(r"multiprocessing\.(resource_tracker|forkserver)|compile_worker")


def read_parent_settings() -> Settings:
    return Settings.from_json(Path(os.environ[_JOURNAL_DIRECTORY_VARIABLE], _SETTINGS_FILE).read_text())


def _map_flags(directory: Path) -> mmap.mmap:
    with open(directory / _FLAGS_FILE, "r+b") as file:
        return mmap.mmap(file.fileno(), len(_FLAG_INDICES))


class Journal:
    """The replacement for a `Report` in a child process. It writes one JSON entry per line."""

    def __init__(self, directory: Path, flags: mmap.mmap) -> None:
        self._directory, self._flags, self._file_descriptor, self._has_pending_launches = directory, flags, -1, False

    def _write_entry(self, entry: object) -> None:
        line = json.dumps(entry).encode() + b"\n"
        with contextlib.suppress(OSError):  # The disk is full, or the parent's check has ended.
            if self._file_descriptor < 0:
                self._file_descriptor, _ = tempfile.mkstemp(".journal", dir=self._directory)
                self._flags[_HAS_ENTRIES] = 1
            if not self._flags[_HAS_LOST_ENTRIES] and os.write(self._file_descriptor, line) == len(line):
                return
        self._flags[_HAS_LOST_ENTRIES] = 1

    def add(self, entry: Finding | UncheckedItem) -> None:
        self._write_entry(dataclasses.asdict(entry))

    def add_launch(self) -> None:
        self._has_pending_launches = True
        self._write_entry(LAUNCH_MARKER)

    def add_suppressed(self) -> None:
        self._write_entry(_SUPPRESSED_MARKER)

    def mark_launches_checked(self) -> None:
        """Record that the diagnostics of all launches so far have been written."""
        if self._has_pending_launches:
            self._has_pending_launches = False
            self._write_entry(_CHECKED_MARKER)


class ChildProcessMonitor:
    """Reads the journals of the processes that report to one directory."""

    def __init__(self, directory: Path) -> None:
        self._directory, self._flags = directory, _map_flags(directory)
        self._read_offsets: dict[str, int] = defaultdict(int)
        self._pending_journals: set[str] = set()
        self._preexisting_pids = set(psutil.pids())

    def create_journal(self) -> Journal:
        return Journal(self._directory, self._flags)

    def record_unhooked_child(self) -> None:
        self._flags[_HAS_UNHOOKED_CHILD] = 1

    def read_new_entries(self) -> Iterator[Finding | UncheckedItem | str]:
        """Yield each new diagnostic, and a marker string for each new launch and suppressed finding."""
        try:
            for name in sorted(os.listdir(self._directory)) if self._flags[_HAS_ENTRIES] else ():
                if name.endswith(".journal"):
                    yield from self._read_journal(name)
        except OSError:  # The script has deleted the temporary directory.
            self._flags[_HAS_LOST_ENTRIES] = 1

    def _read_journal(self, name: str) -> Iterator[Finding | UncheckedItem | str]:
        with open(self._directory / name, "rb") as file:
            file.seek(self._read_offsets[name])
            for line in (line for line in file if line.endswith(b"\n")):
                self._read_offsets[name] += len(line)
                entry = json.loads(line)
                if entry in (LAUNCH_MARKER, _CHECKED_MARKER):
                    (self._pending_journals.add if entry == LAUNCH_MARKER else self._pending_journals.discard)(name)
                if entry != _CHECKED_MARKER:
                    yield entry if isinstance(entry, str) else parse_entry(entry)

    def has_running_child(self) -> bool:
        """Return whether a process started during the check can still launch kernels. Daemons exit with this one."""
        daemon_pids = {child.pid for child in multiprocessing.active_children() if child.daemon}
        for pid in set(psutil.pids()) - self._preexisting_pids - daemon_pids:
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                if (
                    (
                        process.ppid() == os.getpid()
                        or process.environ().get(_JOURNAL_DIRECTORY_VARIABLE) == str(self._directory)
                    )
                    and _MAY_LAUNCH_KERNELS.fullmatch(os.path.basename(process.exe()))
                    and not _HELPER_COMMAND.search(" ".join(process.cmdline()))
                ):
                    return True
        return False

    def find_unchecked_items(self, *, had_running_child: bool) -> Iterator[UncheckedItem]:
        """Yield an item for each reason why the children's diagnostics may be incomplete."""
        if self._pending_journals:
            yield UncheckedItem(
                _CHILD_PROCESS_LABEL, "it was killed, or is still running, with launches that are not yet checked"
            )
        elif had_running_child:
            yield UncheckedItem(_CHILD_PROCESS_LABEL, "it was still running when the check ended: wait for it")
        if self._flags[_HAS_LOST_ENTRIES]:
            yield UncheckedItem(
                _CHILD_PROCESS_LABEL,
                "its findings could not be sent to the parent: free space in TMPDIR, and do not delete it",
            )
        if self._flags[_HAS_UNHOOKED_CHILD]:
            yield UncheckedItem(
                _CHILD_PROCESS_LABEL,
                "its command disables the start-up hook, with Python's -I, -E or -S or by replacing PYTHONPATH",
            )
        for failure in self._directory.glob("*.failed"):
            yield UncheckedItem(
                _CHILD_PROCESS_LABEL, f"it imported Triton and could not be checked: {failure.read_text()}"
            )


@contextlib.contextmanager
def _monitor_directory(directory: Path) -> Iterator[ChildProcessMonitor]:
    monitor = ChildProcessMonitor(directory)
    with hook_child_processes({_JOURNAL_DIRECTORY_VARIABLE: str(directory)}, monitor.record_unhooked_child):
        yield monitor


def join_parent_monitor() -> contextlib.AbstractContextManager[ChildProcessMonitor]:
    """Return a context manager that makes the children of this child process report to the same parent."""
    return _monitor_directory(Path(os.environ[_JOURNAL_DIRECTORY_VARIABLE]))


@contextlib.contextmanager
def monitor_children(settings: Settings) -> Iterator[ChildProcessMonitor]:
    """Create a temporary journal directory, and check the child processes started inside the block with `settings`."""
    try:
        directory, parent_pid = Path(tempfile.mkdtemp(prefix="tritonkit")), os.getpid()
        (directory / _SETTINGS_FILE).write_text(settings.to_json())
        (directory / _FLAGS_FILE).write_bytes(bytes(len(_FLAG_INDICES)))
    except OSError as error:
        raise UnsupportedSetup(f"cannot write temporary files ({error.strerror}): set TMPDIR") from None
    try:
        with _monitor_directory(directory) as monitor:
            yield monitor
    finally:
        if os.getpid() == parent_pid:
            shutil.rmtree(directory, ignore_errors=True)
