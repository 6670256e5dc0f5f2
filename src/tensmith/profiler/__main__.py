"""`python -m tensmith.profiler`, which is `tensmith profile`."""

import sys

from tensmith.cli import main

if __name__ == "__main__":
    sys.exit(main(["profile", *sys.argv[1:]]))
