"""The table that `tritonkit optimize` prints: what each kernel gained."""

from dataclasses import dataclass, field

from tabulate import tabulate

from tritonkit.compiler.findings.text import escape_control_characters
from tritonkit.compiler.isa.report import KernelListing, VariantEntry

_HEADERS = ["kernel", "launches", "plain", "optimised", "fewer", "by"]
_LEGEND = (
    "Plain and optimised are static counts: instructions in loops for the same number of elements, or all instructions "
    "in a kernel without loops."
)


@dataclass
class MeasuredListing(KernelListing):
    """A listing of launches on a GPU. `outcomes` has, for each entry, its measured speed-up and its use."""

    outcomes: list[str] = field(default_factory=list)


def _build_row(entry: VariantEntry) -> list[object]:
    plain_count, optimized_count = entry.hot_instructions
    rewrites = {
        "alignment": entry.alignment,
        "assumptions": len(entry.assumptions) > len(entry.alignment),
        "interior tiles": entry.edge_masks,
        "invariant offsets": entry.has_invariant_offsets,
        "scalar predicates": entry.scalar_predicates,
    }
    names = ", ".join(name for name, is_applied in rewrites.items() if is_applied)
    gain = f"{1 - optimized_count / plain_count:.0%}"
    return [entry.kernel, entry.launch_count, round(plain_count), round(optimized_count), gain, names or "nothing"]


def format_gains(listing: KernelListing) -> str:
    rows, headers = list(map(_build_row, listing.entries)), _HEADERS
    if isinstance(listing, MeasuredListing):
        rows, headers = [[*row, each] for row, each in zip(rows, listing.outcomes, strict=True)], [*headers, "measured"]
    lines = [tabulate(rows, headers, intfmt=","), _LEGEND] if rows else []
    lines += dict.fromkeys(f"{entry.kernel}: {reason}" for entry in listing.entries for reason in entry.rejections)
    lines += [f"{kernel} was not optimised: {reason}" for kernel, reason in listing.unread.items()]
    return escape_control_characters("\n".join(lines)) or "tritonkit: the script launched no kernel"
