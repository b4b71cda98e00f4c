"""A folder with all that a board needs: the bundle, our wheel for Arm, and its dependencies."""

import importlib.metadata
import json
import logging
import os
import re
import shutil
import subprocess
import sys
import tempfile
import urllib.parse
import zipfile
from collections.abc import Sequence
from pathlib import Path

from edgespec.errors import OptionError, SetupError, import_extra
from edgespec.server.settings import Settings
from edgespec.service.installer import service_settings
from edgespec.service.layout import template
from edgespec.service.release import Release, embeddings_within, head_to_serve, warm_prompts_within
from edgespec.storage.atomic import replacing_folder
from edgespec.storage.disk import sha256_of

logger = logging.getLogger(__name__)

#: By JetPack: its Python, and what its system's packages and driver need.
JETPACKS = {"6": ("3.10", ["numpy<2"]), "7": ("3.12", [])}

_COMPILER, _READELF = "aarch64-linux-gnu-g++", "aarch64-linux-gnu-readelf"
# Those of Ubuntu 22.04, on which JetPack 6 is built.
_NEWEST_SYMBOLS = {"GLIBC": (2, 35), "GLIBCXX": (3, 4, 30), "CXXABI": (1, 3, 13)}
_PLATFORMS = ["manylinux2014_aarch64", *(f"manylinux_2_{n}_aarch64" for n in range(17, 36))]
_PIP = (sys.executable, "-m", "pip")
_SUMS_FILE = "SHA256SUMS"


def make_kit(
    bundle_path: Path,
    output: Path,
    jetpack: str,
    source: Path | None,
    config: Path | None,
    draft_head: Path | None = None,
    embedding_bundle: Path | None = None,
    warm_prompts: Path | None = None,
) -> None:
    if (major := jetpack.partition(".")[0]) not in JETPACKS or jetpack == "6.0":
        raise OptionError(f"There is no kit for JetPack {jetpack}; give 6.1, 6.2 or one of 7.")
    if output.exists() and any(output.iterdir()) and not _is_only_a_kit(output):
        raise OptionError(f"{output} holds other files; choose an empty or new --output.")
    draft_head = head_to_serve(bundle_path, draft_head, config)
    warm_prompts = warm_prompts or warm_prompts_within(bundle_path)
    if config:
        _warn_of_files_left_out(service_settings(config, draft_head), warm_prompts)
    import_extra("scikit_build_core", "kit", "A kit")
    uv = import_extra("uv", "kit", "A kit").find_uv_bin()
    embedding_bundle = embedding_bundle or embeddings_within(bundle_path)
    release = Release(bundle_path, draft_head, embedding_bundle, warm_prompts)
    source = source or _own_source()
    python, limits = JETPACKS[major]

    with replacing_folder(output, "choose another --output") as kit:
        wheels = kit / "wheels"
        logger.info("Compiling edgespec for aarch64.")
        wheel = _cross_compile(source, wheels)
        logger.info("Gathering the dependencies for Python %s.", python)
        _download(
            uv,
            [f"edgespec[onnxruntime,serve,tensorrt] @ {wheel.resolve().as_uri()}", "pip", *limits],
            python,
            wheels,
        )
        (kit / "bundle").mkdir()
        release.copy_files(kit / "bundle")
        shutil.copyfile(template("install.sh"), kit / "install.sh")
        (kit / "install.sh").chmod(0o755)
        (kit / "python-version").write_text(f"{python}\n")
        if config:
            shutil.copy(config, kit / "edgespec.toml")
        (kit / _SUMS_FILE).write_text("".join(f"{sha256_of(kit / n)}  {n}\n" for n in _files(kit)))


def _warn_of_files_left_out(settings: Settings, warm_prompts: Path | None) -> None:
    if settings.warm_prompts and not warm_prompts:
        logger.warning(
            "The kit does not hold %s; put it on each board, or pass --warm-prompts.",
            settings.warm_prompts,
        )
    for key in ("drafter_state", "datastore", "draft_model"):
        if path := getattr(settings, key):
            logger.warning("The kit does not hold %s, the %s; put it on each board.", path, key)


def _files(folder: Path) -> list[str]:
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def _is_only_a_kit(folder: Path) -> bool:
    sums = folder / _SUMS_FILE
    lines = sums.read_text(errors="replace").splitlines() if sums.exists() else []
    listed = {line.partition("  ")[2] for line in lines}
    return "python-version" in listed and listed >= set(_files(folder)) - {_SUMS_FILE}


def _own_source() -> Path:
    """The folder that pip installed from, or else this one."""
    origin = json.loads(
        importlib.metadata.distribution("edgespec").read_text("direct_url.json") or "{}"
    )
    url = urllib.parse.urlsplit(origin.get("url", ""))
    folder = Path(urllib.parse.unquote(url.path))
    return folder if url.scheme == "file" and (folder / "kernels").is_dir() else Path.cwd()


def _cross_compile(source: Path, wheels: Path) -> Path:
    if not (source / "kernels/include/edgespec.h").exists():
        raise SetupError(f"{source} is not edgespec's source; pass its clone as --source.")
    if not (shutil.which(_COMPILER) and shutil.which(_READELF)):
        raise SetupError(f"There is no {_COMPILER}; run `sudo apt install g++-aarch64-linux-gnu`.")
    defines = {"SYSTEM_NAME": "Linux", "SYSTEM_PROCESSOR": "aarch64", "CXX_COMPILER": _COMPILER}
    options = [f"--config-settings=cmake.define.CMAKE_{k}={v}" for k, v in defines.items()]
    # An isolated build would take the variable below for this machine's, and compile its own tools.
    options += ["--no-build-isolation", "--no-deps", "--wheel-dir", str(wheels)]
    command = [*_PIP, "wheel", *options, str(source.resolve())]
    _run("Compiling", command, _PYTHON_HOST_PLATFORM=_PLATFORMS[-1])
    (wheel,) = wheels.glob("edgespec-*.whl")
    with zipfile.ZipFile(wheel) as archive, tempfile.TemporaryDirectory() as scratch:
        library = archive.extract("edgespec/native/libedgespec.so", scratch)
        check_symbol_versions(_run("Inspecting", [_READELF, "--version-info", "--wide", library]))
    return wheel


def check_symbol_versions(listing: str) -> None:
    for family, version in re.findall(r"\b(GLIBC|GLIBCXX|CXXABI)_(\d[\d.]*)", listing):
        if tuple(map(int, version.split("."))) > _NEWEST_SYMBOLS[family]:
            raise SetupError(
                f"This cross-compiler's library needs {family}_{version}, which JetPack 6 lacks; "
                "make the kit on Ubuntu 22.04 or Debian 12."
            )


def _download(uv: str, requirements: Sequence[str], python: str, wheels: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        wanted, pinned = Path(scratch, "wanted.in"), Path(scratch, "pinned.txt")
        wanted.write_text("\n".join(requirements))
        target = ["--python-version", python, "--only-binary", ":all:"]
        resolve = [uv, "pip", "compile", str(wanted), "--python", sys.executable, *target]
        resolve += ["--python-platform", "aarch64-manylinux_2_35", "--no-emit-package", "edgespec"]
        _run("Resolving", [*resolve, "--output-file", str(pinned)])
        platforms = [f"--platform={platform}" for platform in _PLATFORMS]
        fetch = [
            *_PIP,
            "download",
            "--no-deps",
            "--dest",
            str(wheels),
            "--requirement",
            str(pinned),
        ]
        _run("Downloading", [*fetch, *target, *platforms])


def _run(stage: str, command: Sequence[str], **variables: str) -> str:
    done = subprocess.run(
        command, capture_output=True, text=True, errors="replace", env=os.environ | variables
    )
    if done.returncode:
        logger.warning("%s", (done.stdout + done.stderr).strip()[-3000:])
        raise SetupError(f"{stage} failed, as shown above; check the network and the tools named.")
    return done.stdout
