"""The benchmarks run and report. No speed is asserted."""

import json
import re
import sys

from benchmarks import acceptance, demo, gpu_estimate, quantisation, questions, speed
from edgespec.bundle.reader import Bundle
from tests.support.checkpoints import TEXT
from tests.support.targets import REPOSITORY


def output_of(module, arguments, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["benchmark", *map(str, arguments)])
    module.main()
    return capsys.readouterr().out


def test_every_tenth_question_with_the_tasks_taking_turns(tmp_path):
    lines = [json.dumps({"turns": [str(index), "second"]}) for index in range(480)]
    (tmp_path / "question.jsonl").write_text("\r\n".join(lines) + "\n\n", "utf-8-sig")
    asked = list(map(int, questions.read_questions(tmp_path / "question.jsonl")))
    assert asked[:8] == [0, 80, 160, 240, 320, 400, 10, 90]
    assert sorted(asked) == list(range(0, 480, 10))


def test_speed(bundle, monkeypatch, capsys):
    monkeypatch.setattr(speed, "_STARTS", 1)
    output = output_of(speed, [bundle], monkeypatch, capsys)
    assert "identical answers: 16 of 16" in output
    shares = re.findall(r"drafting and Python (\S+)%", output)
    assert [0 < float(share) < 100 for share in shares] == [True, True]


def test_acceptance(bundle, monkeypatch, capsys):
    one, eight = output_of(acceptance, [bundle, "--rows", 1, 8], monkeypatch, capsys).splitlines()
    assert float(one.split()[-1]) == 1 < float(eight.split()[-1])


def test_quantisation(checkpoint, bundles, tmp_path, monkeypatch, capsys):
    (tmp_path / "text").write_text(TEXT, "utf-8")
    arguments = [checkpoint, tmp_path / "text", "--chunks", 2, "--alternatives"]
    output = output_of(quantisation, arguments, monkeypatch, capsys)
    int8, int4, *others = map(float, re.findall(r"KL ([\d.]+)", output))
    assert int8 < int4 < 2 * Bundle(bundles["int4"]).manifest.quality.kl_divergence
    assert len({int4, *others}) == 7


def test_demo(bundle, capsys):
    demo.main(bundle)
    assert len(re.findall(r"(RACER|plain): +[\d.]+ tokens/s", capsys.readouterr().out)) == 2


def test_every_shape_fills_every_multiprocessor():
    for gpu in gpu_estimate.GPUS:
        for model in gpu_estimate.MODELS:
            blocks = gpu_estimate.estimate(gpu_estimate.SHAPES[model], gpu).working_blocks
            assert min(blocks.values()) >= gpu.multiprocessors, (model, gpu.name, blocks)


def test_the_documented_estimate_is_current():
    assert gpu_estimate.table() in (REPOSITORY / "docs" / "gpu.md").read_text("utf-8")
