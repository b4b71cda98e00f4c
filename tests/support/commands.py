"""Three ways to run a command. The fixture `command` chooses between the first two."""

import contextlib
import io
import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from unittest import mock

import pytest
import torch

from edgespec.cli.main import main

EDGESPEC = [sys.executable, "-m", "edgespec"]
STEERED = [sys.executable, "-m", "tests.support.steered_server"]


def edgespec(*arguments, stdin=b"", **options):
    done = subprocess.run(
        [*EDGESPEC, *map(str, arguments)], input=stdin, capture_output=True, timeout=300, **options
    )
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    return done


def in_process(*arguments, stdin=b"", env=()):
    """As `edgespec`, without the second that a process takes to start."""
    streams = {
        name: io.TextIOWrapper(io.BytesIO(data), "utf-8", write_through=True)
        for name, data in [("stdin", stdin), ("stdout", b""), ("stderr", b"")]
    }
    argv, logger = ["edgespec", *map(str, arguments)], logging.getLogger("edgespec")
    with (
        contextlib.ExitStack() as restoring,
        mock.patch.multiple(sys, argv=argv, **streams),
        mock.patch.dict(os.environ, env),
        mock.patch.multiple(logger, handlers=[], propagate=True),
        mock.patch.object(signal, "signal"),
    ):
        restoring.callback(logger.setLevel, logger.level)
        with pytest.raises(SystemExit) as ending:
            main()
    printed = (streams[name].buffer.getvalue().decode() for name in ("stdout", "stderr"))
    return subprocess.CompletedProcess(argv, ending.value.code, *printed)


def forked(*arguments, prepare):
    """In a copy of this process, which has torch loaded and calls `prepare` first."""

    def run():
        # OpenMP's threads do not survive a fork.
        torch.set_num_threads(1)
        sys.argv = ["edgespec", *map(str, arguments)]
        sys.stdout, sys.stderr = output, errors
        prepare()
        main()

    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        child = multiprocessing.get_context("fork").Process(target=run, daemon=True)
        child.start()
        child.join(300)
        child.kill()
        output.seek(0)
        errors.seek(0)
        return subprocess.CompletedProcess(arguments, child.exitcode, output.read(), errors.read())


def assert_one_sentence(done, *words):
    """A refusal: a non-zero status, and a last line with the cause and the remedy."""
    last = done.stderr.splitlines()[-1]
    assert done.returncode > 0
    assert "Traceback" not in done.stderr
    assert done.stdout == ""
    assert last.startswith("edgespec: ")
    assert "; " in last
    for word in words:
        assert word in last
