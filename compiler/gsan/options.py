"""GSan's switches. All but `check_values` affect only its cost, never its findings."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    check_values: bool = True
    """Test the values that a kernel computes, its hints, its loaded indices and its tensors' layouts."""

    merge_shadow_updates: bool = True
    """Adjacent elements that are always accessed together share one shadow cell."""

    prove_bounds: bool = True
    """Omit the bounds probes of accesses that are proved in bounds for the launch's arguments."""

    shadow_read_only: bool = False
    """Also shadow memory that is never written. Useful only to measure `merge_shadow_updates` on loads."""

    prove_disjointness: bool = True
    """Omit the shadow of an alias group whose accesses are proved disjoint across programs and threads."""
