"""The benchmark of windows and recurrent state runs, on the checkpoints that are written for it."""

import dataclasses
import json
import re
import sys

import pytest

from benchmarks import families, random_family
from edgespec.bundle.reader import Bundle
from edgespec.selftest.shapes import SHAPES, DeltaShape
from edgespec_export import export_bundle
from tests.support import checkpoints, llama_server
from tests.support.marks import exhaustive_only


@pytest.mark.parametrize("name", ["qwen3.5-0.8b", exhaustive_only("gemma3-1b")])
def test_families(name, checkpoint, tmp_path, monkeypatch, capsys):
    size = checkpoints.VOCAB_SIZE + 100
    small = {
        "hidden": 64,
        "inner": 64,
        "layers": 4,
        "heads": 2,
        "delta": DeltaShape(1, 2, 128, 128),
    }
    monkeypatch.setitem(SHAPES, name, dataclasses.replace(SHAPES[name], vocab_size=size, **small))
    monkeypatch.setattr(random_family, "_TOKENIZER", checkpoint)
    folder, bundle, server = tmp_path / "checkpoint", tmp_path / "bundle", tmp_path / "server"
    random_family.write_checkpoint(folder, name)
    assert len(json.loads((folder / "tokenizer.json").read_bytes())["model"]["vocab"]) == size
    export_bundle(str(folder), bundle, "int8")
    assert Bundle(bundle).read_graph().is_recurrent == name.startswith("qwen")

    server.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{llama_server.__file__}" "$@"\n')
    server.chmod(0o755)
    (tmp_path / "model.gguf").touch()
    flags = [f"--server={server}", "--threads=1", "--prompt-tokens=40", "--rounds=1"]
    monkeypatch.setattr(sys, "argv", ["", str(bundle), str(tmp_path / "model.gguf"), *flags])
    families.main()
    memory, *lines = capsys.readouterr().out.splitlines()
    assert int(memory.split()[-2]) > 0
    ours, theirs, ratio = re.findall(r"edgespec (\S+), llama.cpp (\S+); ratio (\S+)", lines[1])[0]
    assert float(theirs) == llama_server.TIMINGS["prompt_per_second"]
    assert float(ratio) == pytest.approx(float(ours) / float(theirs), abs=0.01)
    assert len(lines) == 6
