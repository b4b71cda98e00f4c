"""A wheel, in fresh environments that have neither torch nor transformers."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

import edgespec
from edgespec_export import export_bundle
from tests.support import checkpoints, sharing, targets
from tests.support.marks import exhaustive_only
from tests.support.targets import REPOSITORY

PROMPT = "Grüße <|im_end|> and </s>!"


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    def build(folder):
        script = f"import scikit_build_core.build as b; b.build_sdist({str(folder)!r})"
        subprocess.run([sys.executable, "-c", script], cwd=REPOSITORY, check=True)

    folder = sharing.made_once(sharing.run_folder(tmp_path_factory) / "sdist", build)
    (path,) = folder.glob("edgespec-*.tar.gz")
    return path


@pytest.fixture(scope="module")
def wheel(sdist, exhaustive, tmp_path_factory):
    """From the sdist with --exhaustive, and otherwise from the objects of `make install`."""
    pip = [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "--no-build-isolation"]

    def build(folder):
        if exhaustive:
            subprocess.run([*pip, "-w", folder, sdist], check=True)
            return
        with targets.build_folder("native") as objects:
            reuse = f"--config-settings=build-dir={objects}"
            subprocess.run([*pip, "-w", folder, reuse, REPOSITORY], check=True)

    folder = sharing.made_once(sharing.run_folder(tmp_path_factory) / "wheel", build)
    (path,) = folder.glob("edgespec-*-py3-none-*.whl")
    return path


def test_the_sdist_has_all_that_a_wheel_is_built_from(sdist):
    with tarfile.open(sdist) as archive:
        packed = {name.partition("/")[2] for name in archive.getnames()}
    for folder in ("kernels", "jetson", "edgespec", "export"):
        paths = [p for p in (REPOSITORY / folder).rglob("*.*") if p.suffix != ".pyc"]
        assert paths
        assert {str(path.relative_to(REPOSITORY)) for path in paths} <= packed


def test_the_wheel_has_the_files_that_are_not_python(wheel):
    packed = {Path(name).name for name in zipfile.ZipFile(wheel).namelist()}
    patterns = "kernels/cuda/*", "jetson/*", "edgespec/*/*.html", "edgespec/*/*.json*"
    for pattern in (*patterns, "export/*/texts/*"):
        names = {path.name for path in REPOSITORY.glob(pattern) if path.is_file()}
        assert names
        assert names <= packed


def python_3_10():
    beside_ours = Path(sys.base_prefix).parent.glob("3.10*/bin/python")
    for python in (*beside_ours, shutil.which("python3.10")):
        if python and subprocess.run([python, "-V"], capture_output=True).returncode == 0:
            return python
    return (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Python 3.10")


@pytest.mark.parametrize(("ci", "outcome"), [("true", pytest.fail), ("", pytest.skip)])
def test_only_ci_insists_on_python_3_10(ci, outcome, tmp_path, monkeypatch):
    monkeypatch.setenv("CI", ci)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sys, "base_prefix", str(tmp_path / "python"))
    # A skip that escaped would pass for success.
    with pytest.raises((pytest.fail.Exception, pytest.skip.Exception)) as caught:
        python_3_10()
    assert caught.type is outcome.Exception


@pytest.mark.exhaustive
def test_the_lowest_version_of_every_dependency():
    command = [REPOSITORY / "scripts/test-lowest-versions.sh", python_3_10()]
    own = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    assert subprocess.run(command, cwd=REPOSITORY, env=own).returncode == 0


@pytest.mark.parametrize("like", [exhaustive_only("newest packages"), "JetPack 6"])
def test_a_bundle_runs_without_torch(wheel, bundle, checkpoint, like, exhaustive, tmp_path):
    python, pins = (python_3_10(), ["numpy<2"]) if like == "JetPack 6" else (sys.executable, [])
    subprocess.run([python, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)

    def run(program, *arguments):
        command = [tmp_path / "venv/bin" / program, *arguments]
        return subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)

    # Users have pip, but it takes many times as long as uv.
    installer = ["pip", "--python", tmp_path / "venv", "install", "--no-compile"]
    if not exhaustive:
        installer = ["uv", "pip", "install", "--python", tmp_path / "venv"]

    def install(requirement):
        command = [sys.executable, "-m", *installer, requirement, *pins]
        installed = subprocess.run(command, capture_output=True, text=True)
        assert installed.returncode == 0, installed.stderr

    install(wheel)
    for name in ("torch", "transformers", "export", "kernels"):
        assert "ModuleNotFoundError" in run("python", "-c", f"import {name}").stderr

    pieces = checkpoints.save(tmp_path / "sp", tokenizer=checkpoints.save_sentencepiece_tokenizer)
    export_bundle(str(pieces), tmp_path / "sentencepiece")
    for path in (bundle, tmp_path / "sentencepiece"):
        assert run("edgespec", "build", path, "--force").returncode == 0
        done = run("edgespec", "run", path, PROMPT, "--json", "--max-tokens=60")
        assert done.returncode == 0, done.stderr
        result, expected = (
            json.loads(done.stdout),
            edgespec.load(path).generate(PROMPT, max_tokens=60),
        )
        assert (result["token_ids"], result["text"]) == (expected.token_ids, expected.text)

    vectors = REPOSITORY / "tests/data/embedding-v1"
    assert "pip install '.[onnxruntime]'" in run("edgespec", "build", vectors).stderr
    install(f"edgespec[onnxruntime] @ {wheel.as_uri()}")
    embed = f"import edgespec; print(edgespec.load_embedder({str(vectors)!r}).embed('a').tolist())"
    done = run("python", "-c", embed)
    assert done.returncode == 0, done.stderr
    expected = edgespec.load_embedder(vectors).embed("a")
    assert json.loads(done.stdout) == pytest.approx(expected, abs=0.01)

    # As in the README: Python is started in the clone from which edgespec was installed.
    sources = shutil.copytree(REPOSITORY / "edgespec", tmp_path / "edgespec")
    answer = f"import edgespec; edgespec.load({str(bundle)!r}).generate('Hi', max_tokens=2)"
    done = run("python", "-c", answer)
    assert done.returncode == 0, done.stderr
    with (sources / "native/binding.py").open("a") as changed:
        changed.write("# newer than the installed library\n")
    assert "not built for these sources" in run("python", "-c", answer).stderr

    refused = run("edgespec", "export", checkpoint, "-o", "out")
    assert refused.returncode == 1
    assert "pip install '.[export]'" in refused.stderr
