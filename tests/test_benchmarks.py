"""The benchmarks run and report. No speed is asserted."""

import contextlib
import json
import re
import subprocess
import sys

import numpy as np
import psutil
import pytest

from benchmarks import (
    acceptance,
    busy,
    cactus,
    demo,
    experts,
    gpu_estimate,
    llama_cpp,
    quantisation,
    questions,
    random_deco,
    refusals,
    robot,
    service,
    soak,
    speed,
    write_dialogues,
)
from edgespec.backends.cuda.kv_cache import kv_cache_bytes
from edgespec.backends.cuda.memory import cache_bytes_per_step
from edgespec.backends.cuda.operands import StepShape
from edgespec.backends.cuda.operators import OperatorLaunches, links_of
from edgespec.backends.cuda.packing import plan_of
from edgespec.backends.cuda.tuning import Tuning
from edgespec.bundle.reader import Bundle
from edgespec.priming.dialogues import DIALOGUES
from edgespec.selftest.timing import weight_bytes_per_step
from edgespec_export.config import read_config
from edgespec_export.families.deco.torch_model import build_deco
from scripts import fit_drafter
from tests.support import llama_server
from tests.support.checkpoints import TEXT
from tests.support.server import Server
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


@pytest.mark.exhaustive
def test_robot(bundle, monkeypatch, capsys):
    monkeypatch.setattr(robot, "_CHAT_CONTEXT", 300)
    output = output_of(robot, [bundle, "--scale=0.04", "--threads=1"], monkeypatch, capsys)
    assert "is the same" in output
    assert re.search(r"differ from undisturbed ones: 0 of \d", output)
    assert re.search(r"20 turns in a context of 300: 0 errors, [1-9]", output)
    assert "warmed" in output


def test_refusals(bundle, exhaustive, monkeypatch, capsys):
    cases = list(refusals.costly_requests())[: None if exhaustive else 1]
    monkeypatch.setattr(refusals, "costly_requests", lambda: cases)
    lines = output_of(refusals, [bundle], monkeypatch, capsys).splitlines()[2:]
    assert [line.split()[-4] for line in lines] == ["400"] * len(cases)


def test_soak(bundle, exhaustive, monkeypatch, capsys):
    requests = 200 if exhaustive else 60
    if not exhaustive:
        monkeypatch.setattr(soak, "_CASES", 12)
    output = output_of(soak, [bundle, f"--requests={requests}"], monkeypatch, capsys)
    lines = re.findall(r"^(.+): (\d+) (right|broken off)$", output, re.MULTILINE)
    assert sum(int(count) for _, count, _ in lines) == requests
    assert {kind: outcome for kind, _, outcome in lines} == {
        **dict.fromkeys(["whole", "streamed", "bad"], "right"),
        **dict.fromkeys(["left mid-stream", "left at once"], "broken off"),
    }
    assert "left in the queue: 0" in output


def test_a_soak_fails_if_the_queue_does_not_empty(bundle, tmp_path, monkeypatch, capsys):
    with Server(tmp_path, bundle) as server:
        running = contextlib.nullcontext((server.url, psutil.Process(server.process.pid)))
        for name, value in {
            "running_server": lambda _: running,
            "_CASES": 1,
            "_PATIENCE_S": 0,
        }.items():
            monkeypatch.setattr(soak, name, value)
        server.order("hold")
        with server.ask_and_wait(), server.ask_and_wait():
            server.wait_for_requests(waiting=1, busy=True)
            with pytest.raises(SystemExit, match="did not empty"):
                output_of(soak, [bundle, "--requests=0"], monkeypatch, capsys)
    assert "left in the queue: 2" in capsys.readouterr().out


@pytest.fixture
def llama_arguments(bundle, tmp_path, monkeypatch):
    servers = []
    for name, flag in [("llama-server", ""), ("fork-server", "--run-time-repack")]:
        program = tmp_path / name
        program.write_text(
            f'#!/bin/sh\nexec "{sys.executable}" "{llama_server.__file__}" "$@" {flag}\n'
        )
        program.chmod(0o755)
        servers += ["--server", program]
    (tmp_path / "q.jsonl").write_text(json.dumps({"turns": [TEXT[:300]], "category": "qa"}))
    for name, value in {
        "_CONTEXT": 700,
        "_LONG_PROMPT": 400,
        "_PROMPT": 100,
        "NEW_TOKENS": 8,
    }.items():
        monkeypatch.setattr(llama_cpp, name, value)
    flags = [*servers, "--spec-bench", tmp_path / "q.jsonl", "--threads=1"]
    return [bundle, tmp_path / "model.gguf", "-o", tmp_path / "out", *flags]


def test_llama_cpp(llama_arguments, tmp_path, monkeypatch, capsys):
    (tmp_path / "model.gguf").touch()
    output = output_of(llama_cpp, llama_arguments, monkeypatch, capsys)
    pattern = r"(.+): edgespec (\S+), llama.cpp (\S+), ik_llama.cpp (\S+); / the best: (\S+)"
    lines = re.findall(pattern, output)
    ours, ratios = ([float(line[n]) for line in lines] for n in (1, 4))
    theirs = [(min if "memory" in line[0] else max)(map(float, line[2:4])) for line in lines]
    assert [line[0].partition(",")[0] for line in lines] == [
        "prefill of 100 tokens",
        "plain decoding after 400 tokens",
        "peak memory",
        "plain decoding",
        "best decoding",
    ]
    assert ratios == pytest.approx(np.divide(ours, theirs), rel=0.01, abs=0.01)
    assert theirs[:2] == list(llama_server.TIMINGS.values())
    assert 1 < theirs[2] < ours[2]

    methods = json.loads((tmp_path / "out/summary.json").read_text())["methods"]
    plain, drafted, *servers = (m["overall"]["decode_tokens_per_s"] for m in methods.values())
    expected = [plain, drafted, max(servers[::2]), max(servers)]
    assert ours[3:] + theirs[3:] == pytest.approx(expected, abs=0.06)
    starts = (tmp_path / "model.gguf").read_text().splitlines()
    assert ["--spec-type" in flags for flags in starts] == [False] * 2 + [False, True] * 2
    assert ["-rtr" in flags for flags in starts] == [False, True] + [False] * 2 + [True] * 2
    assert all(" -t 1 -c 700 " in flags for flags in starts)


def test_a_llama_server_that_does_not_start(llama_arguments, monkeypatch, capsys):
    with pytest.raises(SystemExit, match=r"run it by hand.*model\.gguf"):
        output_of(llama_cpp, [*llama_arguments, "--only=decoding"], monkeypatch, capsys)


def test_busy(bundle, monkeypatch, capsys):
    output = output_of(busy, [bundle, "--questions=2"], monkeypatch, capsys)
    assert len(re.findall("CPU ms per token", output)) == 2
    assert "identical answers: 2 of 2" in output


def test_the_dialogues_answer_their_patterns_and_no_question_that_is_measured():
    asked = [json.loads(line)[0] for line in DIALOGUES.read_bytes().splitlines()]
    assert asked == write_dialogues.questions()
    assert not {*asked} & {*fit_drafter.own_prompts(), *questions.read_questions(questions.UNSEEN)}


def test_acceptance(bundle, monkeypatch, capsys):
    one, eight = output_of(acceptance, [bundle, "--rows", 1, 8], monkeypatch, capsys).splitlines()
    assert float(one.split()[-1]) == 1 < float(eight.split()[-1])


def test_quantisation(checkpoint, bundles, tmp_path, monkeypatch, capsys):
    (tmp_path / "text").write_text(TEXT, "utf-8")
    arguments = [checkpoint, tmp_path / "text", "--chunks", 2, "--bits", 6, "--without-smoothing"]
    output = output_of(quantisation, arguments, monkeypatch, capsys)
    int8, int4, mixed, unsmoothed = map(float, re.findall(r"KL ([\d.]+)", output))
    assert (
        unsmoothed
        != int8
        < mixed
        < int4
        < 2 * Bundle(bundles["int4"]).manifest.quality.kl_divergence
    )


def test_demo(bundle, capsys):
    demo.main(bundle)
    assert len(re.findall(r"(drafted|plain): +[\d.]+ tokens/s", capsys.readouterr().out)) == 2


def test_every_shape_fills_every_multiprocessor():
    for gpu in gpu_estimate.GPUS:
        for model in gpu_estimate.MODELS:
            blocks = gpu_estimate.estimate(gpu_estimate.SHAPES[model], gpu).working_blocks
            assert min(blocks.values()) >= gpu.multiprocessors, (model, gpu.name, blocks)


def test_the_estimate_counts_what_a_real_plan_has(tmp_path):
    shape, gpu = gpu_estimate.SHAPES["tiny"], next(iter(gpu_estimate.GPUS))
    graph = shape.model(tmp_path, 4).graph
    plan, step = plan_of(graph), gpu_estimate.estimate(shape, gpu)
    one_row = StepShape.of(gpu, 2176, 16)(Tuning.default(gpu, False), 1)
    pairs = zip(plan.operators, links_of(plan), strict=True)
    made = [OperatorLaunches(op, {}, link, one_row).launches for op, link in pairs]
    assert step.launches == 3 + sum(map(len, made))
    cache = sum(kv_cache_bytes(op, gpu_estimate.CONTEXT, 16) for op in plan.attentions)
    assert step.bytes_read - cache == pytest.approx(weight_bytes_per_step(graph, 0), rel=0.1)
    assert step.bytes_read - step.greedy_bytes_read == shape.vocab_size * shape.hidden // 2


def test_the_estimate_reads_only_a_window_and_moves_a_state_twice():
    def cache_bytes(name, context):
        return cache_bytes_per_step(
            gpu_estimate.weightless_plan(gpu_estimate.SHAPES[name]), context
        )

    # Gemma 3 1B has 4 full layers, each with a key and a value of 256 halves and their scales.
    assert cache_bytes("gemma3-1b", 2048) - cache_bytes("gemma3-1b", 1024) == 1024 * 4 * 1032
    # Qwen3.5-0.8B has 18 DeltaNet layers, each with 16 states and 3 earlier inputs.
    assert cache_bytes("qwen3.5-0.8b", 0) == 2 * 18 * 4 * (16 * 128 * 128 + 3 * 6144)


def test_the_documented_estimate_is_current():
    assert gpu_estimate.table() in (REPOSITORY / "docs" / "gpu.md").read_text("utf-8")


def test_memory(bundle, checkpoint):
    # In a process of its own, since a child's peak starts at its parent's.
    flags = ["--model", checkpoint, "--contexts=700", "--threads=1"]
    command = [sys.executable, "-m", "benchmarks.memory", bundle, *flags]
    output = subprocess.check_output(command, cwd=REPOSITORY, text=True)
    peak, of_bundle, of_config = map(float, output.splitlines()[-1].split("|")[4:7])
    # So small a model is nearly all interpreter, which differs between machines.
    assert 0.7 < of_bundle < 1.4
    # This bundle has no prior.
    assert (of_config - of_bundle) * peak == pytest.approx(20, abs=2)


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
    assert build_deco(read_config(tmp_path)[1]).num_parameters() == parameters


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
