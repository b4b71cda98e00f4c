"""Runs Python with another version of one of NVIDIA's packages."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.targets import REPOSITORY


def folder_of(name):
    folder = REPOSITORY / "build" / "versions" / name
    if not folder.exists():
        pytest.skip(f"needs {name}; on x86-64, scripts/install-other-versions.sh installs it")
    return folder


def run_module(module, packages, libraries, *arguments):
    """Returns the JSON that it prints."""
    paths = {
        "PYTHONPATH": os.pathsep.join(map(str, [packages, REPOSITORY])),
        "LD_LIBRARY_PATH": os.pathsep.join(map(str, libraries)),
    }
    command = [sys.executable, "-m", module, *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | paths, capture_output=True, text=True, cwd="/")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)
