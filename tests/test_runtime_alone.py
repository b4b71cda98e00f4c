"""A wheel built from the sdist, in fresh environments that have neither torch nor transformers."""

import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import edgespec
from edgespec_export import export_bundle
from tests.support import checkpoints, sharing
from tests.support.marks import exhaustive_only
from tests.support.targets import REPOSITORY

PROMPT = "Grüße <|im_end|> and </s>!"


def build_wheel(folder):
    sdist = f"import scikit_build_core.build as b; b.build_sdist({str(folder)!r})"
    subprocess.run([sys.executable, "-c", sdist], cwd=REPOSITORY, check=True)
    pip = [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "-w", folder, *folder.glob("edgespec-*.tar.gz")], check=True)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = sharing.made_once(sharing.run_folder(tmp_path_factory) / "wheel", build_wheel)
    (path,) = folder.glob("edgespec-*-py3-none-*.whl")
    return path


def test_the_wheel_has_the_files_that_are_not_python(wheel):
    packed = {Path(name).name for name in zipfile.ZipFile(wheel).namelist()}
    patterns = "kernels/cuda/*", "jetson/*", "edgespec/*/*.html", "edgespec/*/*.json*"
    for pattern in (*patterns, "export/*/texts/*"):
        names = {path.name for path in REPOSITORY.glob(pattern)}
        assert names
        assert names <= packed


def python_3_10():
    beside_ours = Path(sys.base_prefix).parent.glob("3.10*/bin/python")
    for python in (*beside_ours, shutil.which("python3.10")):
        if python and subprocess.run([python, "-V"], capture_output=True).returncode == 0:
            return python
    return pytest.skip("needs Python 3.10")


@pytest.mark.parametrize("like", [exhaustive_only("newest packages"), "JetPack 6"])
def test_a_bundle_runs_without_torch(wheel, bundle, checkpoint, like, tmp_path):
    python, pins = (python_3_10(), ["numpy<2"]) if like == "JetPack 6" else (sys.executable, [])
    subprocess.run([python, "-m", "venv", tmp_path / "venv"], check=True)

    def run(program, *arguments):
        command = [tmp_path / "venv/bin" / program, *arguments]
        return subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)

    installed = run("pip", "install", "--no-compile", wheel, *pins)
    assert installed.returncode == 0, installed.stderr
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
