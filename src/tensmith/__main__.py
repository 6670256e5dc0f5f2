"""`python -m tensmith`."""

import sys

from tensmith.cli import main

if __name__ == "__main__":
    sys.exit(main())
