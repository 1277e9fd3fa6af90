"""`tritonkit.optimize()`."""

import contextlib
from collections.abc import Iterator

from tritonkit.compiler.compat.versions import require_supported_version
from tritonkit.compiler.optimizer.options import Options, Policy


@contextlib.contextmanager
def optimize(
    *,
    scalar_predicates: bool = True,
    launch_facts: bool = True,
    true_alignment: bool = True,
    interior_tiles: bool = True,
    invariant_offsets: bool = True,
    background: bool = True,
    measure: bool = True,
) -> Iterator[None]:
    """Run each Triton launch made inside the block, on any thread, with the best variant valid for its arguments.

    With `background`, the plain kernel runs while its variant is compiled. With `measure`, a variant is kept only if
    it ran the program's launches faster than the plain kernel.

    Inside `check` or `profile`, that tool receives the launches unchanged.
    """
    require_supported_version()
    # These imports require a supported Triton version, and take seconds.
    from tritonkit.compiler.optimizer.handler import get_shared_handler, optimize_launches

    options = Options(scalar_predicates, launch_facts, true_alignment, interior_tiles, invariant_offsets)
    with optimize_launches(get_shared_handler(options, Policy(background, measure))):
        yield
