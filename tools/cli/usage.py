"""The options and exit statuses of the `tritonkit` command."""

import argparse
import contextlib
import math
from collections.abc import Callable
from typing import Any, NoReturn

from absl.flags import argparse_flags

from tritonkit.compiler.compat.targets import TARGETS
from tritonkit.compiler.errors import TritonkitError
from tritonkit.compiler.findings.report import Report
from tritonkit.tools.checker.options import CheckOptions

EXIT_USAGE_ERROR, EXIT_FOUND_ERRORS, EXIT_INCOMPLETE = 2, 66, 67


def get_exit_status(report: Report) -> int:
    """Return 0 only if `report` has at least one launch, no unchecked item and no error."""
    return EXIT_FOUND_ERRORS if report.errors else EXIT_INCOMPLETE if report.unchecked or not report.launches else 0


class _Parser(argparse_flags.ArgumentParser):
    def __init__(self, **kwargs: Any) -> None:
        # Leave absl's global flags and --flagfile to the script, which may use absl itself.
        super().__init__(inherited_absl_flags=None, allow_abbrev=False, **kwargs)  # type: ignore[no-untyped-call]

    def error(self, message: str) -> NoReturn:
        raise TritonkitError(f"{message}: see `{self.prog} --help`")


def _add_script_command(commands: Any, name: str, summary: str, exit_help: str) -> argparse.ArgumentParser:
    usage = "%(prog)s [OPTIONS] (SCRIPT | -m MODULE) [ARGS...]"
    command: argparse.ArgumentParser = commands.add_parser(
        name, help=summary, description=f"{summary} {exit_help}", usage=usage
    )
    command.add_argument("-m", action="store_true", dest="is_module", help="run a module, as `python -m` does")
    command.add_argument("script", metavar="SCRIPT")
    command.add_argument("args", nargs=argparse.REMAINDER, metavar="ARGS", help="passed to the script")
    return command


def parse_integer_list(text: str) -> list[int]:
    try:
        return [int(item) for item in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected comma-separated integers, got {text!r}") from None


def _parse_percentage(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= (percentage := float(text.removesuffix("%"))) < math.inf:
            return percentage
    raise argparse.ArgumentTypeError(f"expected a percentage of 0 or more, got {text!r}")


def parse_name_list(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def parse_source_line(text: str) -> tuple[str, int]:
    file, _, line = text.rpartition(":")
    if not line.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a line number or FILE:N, got {text!r}")
    return file, int(line)


def _add_optimizer_flags(add_option: Callable[..., Any]) -> None:
    help_texts = {
        "true_alignment": "use only the divisibility by 16 that Triton knows",
        "interior_tiles": "run interior tiles with the same masks as edge tiles",
        "invariant_offsets": "let loops advance the offsets of AMD buffer accesses, not their base pointers",
        "launch_facts": "assume no comparison's result and no loop's trip count",
        "scalar_predicates": "do not rewrite TDM predicates",
    }
    for name, help_text in help_texts.items():
        add_option(f"--no-{name.replace('_', '-')}", action="store_false", dest=name, help=help_text)


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="tritonkit", description="Check, profile, optimize or disassemble the Triton kernels of a script."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")

    exit_help = (
        f"Exits {EXIT_FOUND_ERRORS} on errors, {EXIT_INCOMPLETE} if no kernel was launched or the report has "
        "unchecked items, and otherwise with the script's status."
    )
    summary = "Run a script with every Triton launch checked."
    add_option = _add_script_command(commands, "check", summary, exit_help).add_argument
    add_option("--report", metavar="FILE", help="also write the report as JSON")
    CheckOptions.add_flags(add_option)

    summary = "Check a saved launch again, on the CPU."
    command = commands.add_parser("replay", help=summary, description=f"{summary} Exits as `check` does.")
    command.set_defaults(is_module=False, args=[])
    command.add_argument("script", metavar="FILE", help="written by `tritonkit check --save`")
    add_option = command.add_argument
    add_option("--report", metavar="FILE", help="also write the report as JSON")
    add_option("--error", metavar="KINDS", help="report the warnings of these kinds as errors")
    add_option("--print", metavar="NAMES", dest="names", type=parse_name_list, help="print these variables at --line")
    add_option(
        "--line", metavar="[FILE:]N", type=parse_source_line, help="a line of the kernel or of a function that it calls"
    )
    add_option(
        "--program",
        metavar="X,Y,Z",
        type=parse_integer_list,
        help="print for this program (default: that of the first finding)",
    )

    summary = "Run a script, and show why each kernel takes its time and what to change."
    add_option = _add_script_command(commands, "profile", summary, "Exits with the script's status.").add_argument
    add_option(
        "--output", metavar="DIR", default="tritonkit-profile", help="the output directory (default: %(default)s)"
    )
    add_option("--report", metavar="FILE", help="also write the counts and the advice as JSON")
    add_option(
        "--target", metavar="ARCH", help=f"estimate on the CPU, unless the GPU is of this kind: {', '.join(TARGETS)}"
    )
    add_option(
        "--automatic-scopes", action="store_true", help="ignore a kernel's own scopes and insert scopes automatically"
    )
    add_option("--buffer", default="auto", help="the memory that buffers records: auto (default), shared or global")
    add_option(
        "--every-program", metavar="N", type=int, help="profile one program in N (default: by the size of the grid)"
    )
    add_option("--warps", metavar="0,4", type=parse_integer_list, help="sample only these warps of each program")
    add_option(
        "--no-parallel-finalize",
        action="store_false",
        dest="parallel_finalize",
        help="let one thread copy out every warp's records: the same profile, more slowly",
    )

    summary = "Compare two reports of `profile`, by kernel and source line."
    command = commands.add_parser("diff", help=summary, description=summary)
    command.set_defaults(is_module=False, args=[])
    command.add_argument("script", metavar="OLD", help="written by `tritonkit profile --report`")
    command.add_argument("new_report", metavar="NEW")
    command.add_argument(
        "--max-increase",
        metavar="PERCENT",
        type=_parse_percentage,
        help=f"exit {EXIT_FOUND_ERRORS} if a kernel is missing from NEW, or one of its counts has grown by more",
    )

    summary = "Run a script on the CPU and show the cost of each kernel's original and optimized machine code."
    exit_help = (
        f"Exits {EXIT_INCOMPLETE} if no kernel was launched or a kernel could not be read, "
        "and otherwise with the script's status."
    )
    add_option = _add_script_command(commands, "isa", summary, exit_help).add_argument
    add_option("--target", metavar="ARCH", required=True, help=f"compile for {', '.join(TARGETS)}")
    add_option("--report", metavar="FILE", help="also write the report as JSON")
    add_option(
        "--compile-only", action="store_true", help="do not run the kernels, which leaves their outputs unwritten"
    )
    _add_optimizer_flags(add_option)

    summary = "Run a script with its kernels optimized, and show what each gained."
    add_option = _add_script_command(commands, "optimize", summary, "Exits with the script's status.").add_argument
    _add_optimizer_flags(add_option)
    add_option("--no-background", action="store_false", dest="background", help="make launches wait for compilation")
    add_option("--no-measure", action="store_false", dest="measure", help="use variants without timing them")
    return parser
