"""The benchmark runs and reports, and a server's memory is flat. No speed is asserted."""

import re
import sys

import pytest

from benchmarks import images
from benchmarks.serving import running_server
from tests.bundle.test_stored_formats import DATA

pytestmark = pytest.mark.exhaustive

BUNDLE = DATA / "vision-v3-qwen"


@pytest.fixture
def report(monkeypatch, capsys):
    def run(part, *flags):
        arguments = [part, str(BUNDLE), "--threads=1", "--detail=low", *flags]
        monkeypatch.setattr(sys, "argv", ["benchmark", *arguments])
        images.main()
        return capsys.readouterr().out

    return run


def test_speed_beside_a_stand_in_for_llama_cpp(report, monkeypatch):
    monkeypatch.setattr(images, "serving", lambda *_: running_server(BUNDLE, "--threads=1"))
    files = "--gguf=a", "--mmproj=b", "--server=true"
    text = report("speed", *files, "--frames=1", "--max-tokens=8")
    assert len(re.findall(r"first token after \d+ ms", text)) == 4
    assert re.search(r"second question / first: \d", text)


def test_memory_is_flat_over_a_thousand_frames(report):
    text = report("memory")
    assert float(re.fullmatch(r"1000 frames: .*growth: (.*)%\n", text)[1]) < 2, text
