"""The wheels that travel with the sources, and the installation from both."""

import importlib
import importlib.metadata
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks.gpu_probe import REPOSITORY, ProbeError

PYTHON_VERSION = "3.12"
MOST_BYTES = 60_000_000
# Always ours, since an old `packaging` in the system breaks the build. CMake (31 MB) and NVRTC
# (59 MB) do not fit, so the machine must have them. PyTorch for CUDA brings NVRTC.
BUILD_TOOLS = ("scikit_build_core", "packaging", "pathspec", "ninja")
# Ours only where the system has none: its own suit its driver and its PyTorch.
LIBRARIES = (
    *("boltons", "msgspec", "numpy", "platformdirs", "psutil", "tokenizers"),
    *("cuda_bindings", "cuda_pathfinder", "jinja2", "markupsafe"),
)
_GLIBC_MINORS = range(17, 29)


def fetch(folder: Path) -> int:
    """At the versions of requirements.lock, for this processor. Returns their bytes."""
    pins = re.findall(r"^(\S+)==(\S+)$", (REPOSITORY / "requirements.lock").read_text(), re.M)
    versions = {name.lower().replace("-", "_"): version for name, version in pins}
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in _GLIBC_MINORS)]
    with tempfile.TemporaryDirectory() as fresh:
        _pip(
            *("download", "--no-deps", "--only-binary=:all:", "--dest", fresh),
            f"--python-version={PYTHON_VERSION}",
            *(f"--platform={tag}_{platform.machine()}" for tag in tags),
            *(f"{name}=={versions[name]}" for name in (*BUILD_TOOLS, *LIBRARIES)),
        )
        folder.mkdir(parents=True, exist_ok=True)
        # Two versions of a package would stop the installation.
        for old in _wheels_of(folder, (*BUILD_TOOLS, *LIBRARIES)):
            old.unlink()
        shutil.copytree(fresh, folder, dirs_exist_ok=True)
    size = sum(path.stat().st_size for path in folder.iterdir())
    if size > MOST_BYTES:
        raise ProbeError(
            f"{folder} holds {size / 1e6:.1f} MB, and only {MOST_BYTES / 1e6:.0f} MB may travel."
        )
    return size


def install(folder: Path, site: Path) -> list[str]:
    """Returns the wheels that it used. Without any, the system's own packages may still do."""
    tools = site.with_name("build-tools")
    missing = [name for name in LIBRARIES if version_of(name) is None]
    chosen = {tools: _wheels_of(folder, BUILD_TOOLS), site: _wheels_of(folder, missing)}
    offline = "install", "--no-index", "--no-deps", "--no-compile", "--upgrade"
    for target, paths in chosen.items():
        if paths:
            _pip(*offline, "--target", target, *paths)
    _pip(*offline, "--no-build-isolation", "--target", site, REPOSITORY, tools=tools)
    importlib.invalidate_caches()
    return [path.name for paths in chosen.values() for path in paths]


def version_of(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _wheels_of(folder: Path, packages: Sequence[str]) -> list[Path]:
    return [path for name in packages for path in sorted(folder.glob(f"{name}-*.whl"))]


def _pip(*arguments: str | Path, tools: Path | None = None) -> None:
    environment = dict(os.environ)
    if tools:
        # An environment that is not activated still has its CMake beside its Python.
        path = [str(tools / "bin"), str(Path(sys.executable).parent), *os.get_exec_path()]
        environment["PATH"] = os.pathsep.join(path)
        inherited = filter(None, [os.environ.get("PYTHONPATH")])
        environment["PYTHONPATH"] = os.pathsep.join([str(tools), *inherited])
    command = [sys.executable, "-m", "pip", "--disable-pip-version-check", *map(str, arguments)]
    if subprocess.run(command, env=environment).returncode:
        raise ProbeError(f"`pip {arguments[0]}` failed; its output says why.")
