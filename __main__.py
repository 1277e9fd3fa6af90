"""`python -m tritonkit`."""

import sys

from tritonkit.tools.cli.commands import main

if __name__ == "__main__":
    sys.exit(main())
