"""`python -m akg_compare` is the `akg-compare` command."""

import sys

from akg_compare.cli import main

if __name__ == "__main__":
    sys.exit(main())
