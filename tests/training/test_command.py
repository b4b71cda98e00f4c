"""`edgespec train`, as a user runs it. A minute is 60 attempts or steps: see `ticking`."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch

import edgespec
from edgespec.backends.cache import builds_folder
from edgespec.device import host
from edgespec.storage import disk
from edgespec.training import plan
from edgespec.training.locks import holding
from edgespec.training.texts import read_texts
from edgespec_export import training
from edgespec_export.training import methods
from edgespec_export.training.optimiser import Optimiser
from tests.support.commands import EDGESPEC, assert_one_sentence, in_process
from tests.support.training import LAYERS

pytestmark = pytest.mark.usefixtures("fresh_home")


@pytest.fixture
def train(ruled, tmp_path, clock):
    def run(*flags, minutes=0.2, output=tmp_path / "head"):
        return in_process("train", ruled, "-o", output, "--minutes", minutes, *flags)

    return run


def data_folder():
    [folder] = builds_folder().glob("*/training-*")
    return folder


def agreement(done):
    assert done.returncode == 0, done.stderr
    [line] = [line for line in done.stdout.splitlines() if line.startswith("Agreement")]
    return [float(share) / 100 for share in re.findall(r"([\d.]+)%", line)]


def test_a_head_learns_a_rule(train, ruled, tmp_path, monkeypatch):
    monkeypatch.setitem(methods.BATCH_ROWS, False, 256)
    done = train(minutes=2)
    assert min(agreement(done)) > 0.9
    manifest = json.loads((tmp_path / "head" / "manifest.json").read_text())
    assert manifest["agreement"] == pytest.approx(agreement(done)[0], abs=0.0005)
    assert "% done; held-out agreement: token 1" in done.stderr
    assert re.search(r"from [\d.]+ to [\d.]+ tokens/s", done.stdout)
    checkpoint = Path(re.search("checkpoint is in (.+)", done.stdout)[1])
    assert {path.name for path in checkpoint.iterdir()} == {"config.json", "model.safetensors"}
    answers = []
    for options in {"drafter": "none"}, {"drafter": "eagle3", "draft_head": tmp_path / "head"}:
        with edgespec.load(ruled, tree_size=16, **options) as model:
            answers.append(model.generate("Go on", max_tokens=60))
    assert answers[0].token_ids == answers[1].token_ids
    assert answers[1].mean_accepted > 3


def test_methods_share_the_data_and_the_cache_accounts_for_it(train, ruled):
    def files():
        return {path.name: path.read_bytes() for path in data_folder().glob("t*.*")}

    def steps(method):
        with mock.patch.object(
            Optimiser, "step", autospec=True, side_effect=Optimiser.step
        ) as step:
            assert train("--method", method).returncode == 0
        return step.call_count

    first, before = steps("medusa"), files()
    assert before.keys() == {"texts.jsonl", f"tap-{LAYERS}.bf16"}
    assert steps("kangaroo") > first
    after = files()
    assert len(after.pop("tap-2.bf16")) == len(before[f"tap-{LAYERS}.bf16"])
    assert after == before

    folder = data_folder()
    [entry] = json.loads(in_process("cache", "list", "--json").stdout)["entries"]
    [part] = [part for part in entry["parts"] if part["kind"] == "training"]
    assert part["bytes"] == sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    assert "training data" in in_process("cache", "list").stdout
    in_process("cache", "clean")
    assert folder.exists()
    in_process("cache", "clean", ruled)
    assert not folder.exists()


def test_it_resumes_where_it_was_interrupted(train, tmp_path):
    seen, step = [], Optimiser.step

    def interrupted(optimiser, progress):
        seen.append((progress, optimiser.parameters[0].detach().clone()))
        if len(seen) == 4:
            raise KeyboardInterrupt
        return step(optimiser, progress)

    with mock.patch.object(Optimiser, "step", interrupted):
        assert train().returncode == 128 + signal.SIGINT
        assert not (tmp_path / "head").exists()
        texts = (data_folder() / "texts.jsonl").read_bytes()
        done = train()
    assert (done.returncode, "Resuming" in done.stderr) == (0, True)
    assert seen[4][0] == seen[3][0] > 0
    assert torch.equal(seen[4][1], seen[3][1])
    assert not torch.equal(seen[4][1], seen[0][1])
    assert (data_folder() / "texts.jsonl").read_bytes() == texts
    assert not list(data_folder().glob("*.state"))


def test_a_damaged_state_starts_again(train):
    with mock.patch.object(Optimiser, "step", side_effect=KeyboardInterrupt):
        train("--method", "medusa")
    [state] = data_folder().glob("*.state")
    state.write_bytes(state.read_bytes()[:1000])
    done = train("--method", "medusa")
    assert (done.returncode, "is damaged; starting again" in done.stderr) == (0, True)


def test_the_users_prompts_are_answered(train, tmp_path):
    prompts = tmp_path / "prompts.txt"
    prompts.write_text("Où est la gare ?\r\nIs it far?\r\n" + "long " * 900, "utf-16", newline="")
    done = train("--method", "medusa", "--prompts", prompts)
    assert (done.returncode, "exceed 700 tokens: 1." in done.stderr) == (0, True)
    asked = {t.asked for t in read_texts(data_folder() / "texts.jsonl") if t.kind == "user"}
    assert asked == {"Où est la gare ?", "Is it far?"}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--method", "dflash"], "eagle3, eagle, medusa, kangaroo, cats"),
        (["--minutes", "0"], "above 0"),
        (["--minutes", "nan"], "above 0"),
        (["--prompts", "absent.txt"], "absent.txt"),
        (["--threads", "0"], "--threads"),
    ],
)
def test_bad_options_are_refused(train, flags, words):
    assert_one_sentence(train(*flags), words)


def test_the_help_names_the_exporters_methods():
    assert tuple(training.METHODS) == plan.METHODS


def test_what_would_fail_later_is_refused_before_any_work(train, ruled, bundle, tmp_path):
    notes, long = tmp_path / "mine" / "notes.txt", tmp_path / "long.txt"
    notes.parent.mkdir()
    notes.write_text("mine")
    long.write_text("long " * 900)
    assert_one_sentence(train(output=notes.parent), "notes.txt")
    assert_one_sentence(train(output=notes / "head"), "Cannot write")
    assert_one_sentence(train(output=ruled), "is a bundle")
    shallow = in_process("train", bundle, "-o", tmp_path / "head", "--method", "cats")
    assert_one_sentence(shallow, "3 layers or more")
    with mock.patch.object(host, "available_memory", return_value=10**6):
        assert_one_sentence(train(), "its training need", "1 MB is available")
    # Enough for the head, but not for the states of a day's text.
    with mock.patch.object(disk.shutil, "disk_usage", return_value=mock.Mock(free=10**8)):
        assert_one_sentence(train(minutes=1440), "100 MB free", "lower --minutes")
    with holding(data_folder() / "eagle3.lock", pytest.fail):
        assert_one_sentence(train(), "Another process is training")
    assert_one_sentence(train("--prompts", long), "No prompt fits")
    assert not any(path.stat().st_size for path in builds_folder().glob("*/training-*/*"))


def test_without_the_extra_it_names_the_remedy(train, monkeypatch):
    for name in [
        name for name in sys.modules if re.match(r"edgespec(_export)?\.training\.?", name)
    ]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "accelerate", None)
    monkeypatch.setattr(edgespec, "training", edgespec.training)
    assert_one_sentence(train(), "accelerate", "[export]")


@pytest.mark.exhaustive
def test_it_resumes_after_a_kill(ruled, tmp_path):
    command = [*EDGESPEC, "train", ruled, "-o", tmp_path / "head", "--minutes", "0.3"]
    for awaited in "texts.jsonl", "*.state":
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            while not any(p.stat().st_size for p in builds_folder().glob(f"*/train*/{awaited}")):
                assert process.poll() is None
                time.sleep(0.05)
            process.kill()
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (done.returncode, "Resuming" in done.stderr) == (0, True)
    assert (tmp_path / "head" / "manifest.json").exists()


_ONE_OF_TWO = """
import os, sys, torch
from edgespec.cli.main import main
from edgespec_export.training.optimiser import Optimiser

log, step = open(f"{sys.argv.pop(1)}/rank-{os.environ['RANK']}", "w", buffering=1), Optimiser.step

def logged(optimiser, progress):
    weights = sum(float(p.detach().double().abs().sum()) for p in optimiser.parameters)
    print(progress, weights, file=log)
    return step(optimiser, progress)

Optimiser.step = logged
main()
"""


@pytest.mark.exhaustive
def test_two_processes_train_one_head(ruled, tmp_path):
    (script := tmp_path / "rank.py").write_text(_ONE_OF_TWO)
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    # Without --multi_gpu, accelerate would start one process. With no GPU, they use the CPU.
    launch = ["--multi_gpu", "--num_processes", "2", "--main_process_port", str(port)]
    flags = ["-o", tmp_path / "head", "--minutes", "0.4", "--threads", "1"]
    done = subprocess.run(
        [
            *(sys.executable, "-m", "accelerate.commands.launch", *launch),
            *(script, tmp_path, "train", ruled, *flags),
        ],
        capture_output=True,
        text=True,
        timeout=600,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
    )
    assert len(agreement(done)) == 3
    first, second = ((tmp_path / f"rank-{rank}").read_text().splitlines() for rank in (0, 1))
    assert first == second
    assert len(set(first)) > 2
    assert done.stderr.count("The model writes") == 1
    texts = read_texts(data_folder() / "texts.jsonl")
    assert [text.number for text in texts] == sorted(text.number for text in texts)
    assert len({tuple(text.tokens) for text in texts}) == len(texts)
    assert (tmp_path / "head" / "manifest.json").exists()
