"""The switches of `tritonkit.optimize`, `tritonkit optimize` and `tritonkit isa`."""

from typing import NamedTuple


class Options(NamedTuple):
    scalar_predicates: bool = True
    launch_facts: bool = True
    true_alignment: bool = True
    interior_tiles: bool = True
    invariant_offsets: bool = True  # It needs `launch_facts`.


class Policy(NamedTuple):
    """When a launch on a GPU may run a variant."""

    background: bool = True  # Run the plain kernel while another process compiles, instead of waiting.
    measure: bool = True  # Use only a variant that was measured to be faster.
