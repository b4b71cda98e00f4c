"""The entry point: every way a command can end becomes a status and at most one sentence."""

import io
import logging
import os
import signal
import sys
from typing import NoReturn

from edgespec.cli.output import note
from edgespec.errors import EdgespecError, OptionError


def main() -> None:
    if sys.stderr is None:  # closed, and print() would then fall back on standard output
        sys.stderr = io.StringIO()
    logger = logging.getLogger("edgespec")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    # Leaves through the clean-up code, so that a stopped export removes its partial files.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as nohup leaves it
            signal.signal(number, lambda caught, _: sys.exit(128 + caught))
    if sys.argv[1:2] == ["serve"]:
        # A stop is no failure, and until the server takes the signal over, nothing needs finishing.
        signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    try:
        # Imported here, so that Ctrl-C is quiet while the libraries load too.
        from edgespec.cli.app import run_command

        sys.exit(run_command(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except EdgespecError as error:
        _fail(str(error), 2 if isinstance(error, OptionError) else 1)
    except MemoryError:
        _fail("Memory ran out; close other programs, lower --context, or use a smaller model.", 1)
    except OSError as error:
        subject = error.filename or "A file"
        _fail(f"{subject} cannot be used ({error.strerror}); check the disk and permissions.", 1)


def _fail(message: str, status: int) -> NoReturn:
    note(f"edgespec: {message}")
    sys.exit(status)
