"""The `tensmith` command. It imports torch only when a model is compiled."""

import os
import sys
from collections.abc import Sequence

from tensmith.cli.terminal import print_error
from tensmith.errors import TensmithError

# What a shell reports for a process that SIGINT or SIGPIPE has ended.
_INTERRUPTED = 130
_PIPE_CLOSED = 141


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, and returns its exit status."""
    try:
        from tensmith.cli.arguments import parse  # here, so that an early Ctrl-C is quiet too

        try:
            arguments = parse(argv)
            arguments.command(arguments)
        finally:
            if sys.stdout and not sys.stdout.closed:  # as a profiled script may leave it
                sys.stdout.flush()
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        # Python flushes once more as it exits, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    except (TensmithError, OSError) as error:
        print_error(str(error))
        return 1
    except MemoryError:
        print_error("out of memory")
        return 1
    return 0
