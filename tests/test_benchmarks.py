"""The benchmarks run and report. No speed is asserted."""

import json
import re
import sys

import pytest

from benchmarks import (
    acceptance,
    cactus,
    demo,
    experts,
    fit_drafter,
    gpu_estimate,
    quantisation,
    questions,
    random_deco,
    service,
    soak,
    speed,
)
from edgespec.bundle.reader import Bundle
from edgespec_export.config import read_config
from edgespec_export.families.deco_torch import build_deco
from tests.support.checkpoints import TEXT
from tests.support.targets import REPOSITORY


def output_of(module, arguments, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["benchmark", *map(str, arguments)])
    module.main()
    return capsys.readouterr().out


def test_every_tenth_question_with_the_tasks_taking_turns(tmp_path):
    lines = [json.dumps({"turns": [str(n), "b"], "category": str(n // 80)}) for n in range(480)]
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


def test_service(bundle, monkeypatch, capsys):
    for name, value in {
        "_SYSTEM_TOKENS": 300,
        "_TURNS": 1,
        "_IDLE_S": 0.1,
        "NEW_TOKENS": 4,
    }.items():
        monkeypatch.setattr(service, name, value)
    output = output_of(service, [bundle], monkeypatch, capsys)
    assert "identical answers: 12 of 12" in output
    assert len(output.splitlines()) == 5


def test_soak(bundle, monkeypatch, capsys):
    output = output_of(soak, [bundle, "--requests=200"], monkeypatch, capsys)
    assert sum(map(int, re.findall(r"(\d+) right", output))) == 200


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
    assert len(re.findall(r"(drafted|plain): +[\d.]+ tokens/s", capsys.readouterr().out)) == 2


def test_every_shape_fills_every_multiprocessor():
    for gpu in gpu_estimate.GPUS:
        for model in gpu_estimate.MODELS:
            blocks = gpu_estimate.estimate(gpu_estimate.SHAPES[model], gpu).working_blocks
            assert min(blocks.values()) >= gpu.multiprocessors, (model, gpu.name, blocks)


def test_the_documented_estimate_is_current():
    assert gpu_estimate.table() in (REPOSITORY / "docs" / "gpu.md").read_text("utf-8")


def test_experts(sparse_bundles, monkeypatch, capsys):
    arguments = [sparse_bundles["deco"], "--questions", 3, "--max-tokens", 40]
    output = output_of(experts, arguments, monkeypatch, capsys)
    assert "identical answers: 3 of 3" in output
    unions = [float(share) for share in re.findall(r"union at \d+ rows: (\S+)%", output)]
    assert 10 < unions[0] < 30 < unions[-1]


@pytest.mark.parametrize(
    ("size", "parameters"),
    [("0.1b", 221_854_518), ("0.2b", 392_747_259), ("0.5b", 721_300_306), ("1.2b", 1_450_770_714)],
)
def test_random_deco_has_the_published_sizes(size, parameters, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(random_deco.SIZES[size]))
    assert build_deco(read_config(tmp_path)).num_parameters() == parameters


def test_cactus(bundle, monkeypatch, capsys):
    output = output_of(cactus, [bundle, "--deltas", 0, 50, "--questions", 2], monkeypatch, capsys)
    exact, lossy = map(float, re.findall(r"(\S+) tokens per step", output))
    assert lossy > exact


def test_fit_drafter(bundle, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(fit_drafter, "own_prompts", lambda: ["Hi", "Hello"])
    output_of(fit_drafter, [bundle, "--output", tmp_path / "weights"], monkeypatch, capsys)
    greedy, sampled = json.loads((tmp_path / "weights").read_text())
    assert any(greedy)
    assert greedy != sampled
