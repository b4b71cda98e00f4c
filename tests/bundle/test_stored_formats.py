"""Files written under each format version. They are never regenerated: they must keep opening."""

import contextlib
import json
from pathlib import Path

import pytest

import edgespec
from edgespec.device.host import device_name
from edgespec.device.records import read_records
from edgespec.load_options import LoadOptions
from edgespec.opening import open_model
from tests.support.pictures import noise

DATA = Path(__file__).parents[1] / "data"


@pytest.mark.usefixtures("isa")
def test_bundle_format_1():
    result = edgespec.load(DATA / "bundle-v1").generate("Hello", max_tokens=6, temperature=0)
    assert result.token_ids == [58, 185, 173, 126, 185, 345]


def test_bundle_format_2():
    result = edgespec.load(DATA / "bundle-v2").generate("Hello", max_tokens=6, temperature=0)
    assert result.token_ids == [58, 185, 173, 126, 185, 345]


@pytest.mark.parametrize(
    ("family", "tokens"),
    [("qwen", [216, 318, 252, 318, 252, 259]), ("gemma", [115, 55, 180, 195, 170, 116])],
)
def test_bundle_format_3_with_head_format_2(family, tokens):
    """The tokens are those of transformers."""
    with edgespec.load(DATA / f"bundle-v3-{family}", drafter="mtp", tree_size=4) as model:
        result = model.generate(list(range(30, 42)), raw=True, max_tokens=6, temperature=0)
    assert result.token_ids == tokens


@pytest.mark.parametrize(
    ("family", "tokens", "logprob"),
    [("qwen", [413, 265, 243, 265, 67, 22], -3.939), ("gemma", [312] * 6, -4.112)],
)
def test_vision_in_format_3(family, tokens, logprob):
    """M-RoPE and DeepStack; image rows that see each other. The values are transformers'."""
    with edgespec.load(DATA / f"vision-v3-{family}", drafter="none") as model:
        result = model.generate("Hello", images=[noise()], max_tokens=6, logprobs=0)
    assert result.token_ids == tokens
    assert result.logprobs[0].logprob == pytest.approx(logprob, abs=0.01)


def test_head_format_1():
    with contextlib.ExitStack() as closing:
        model = open_model(DATA / "bundle-v1", LoadOptions(draft_head=DATA / "head-v1"))
        target = closing.enter_context(contextlib.closing(model.backend))
        head = model.open_head(closing)
        target.prefill([5, 6, 7], 3, None, head.place(3))
        target.keep(range(3))
        head.commit(range(3), [6, 7, 8])
        guesses = [head.guess([-1], [8]), head.guess([0], [9])]
    assert [each.ids[0, :3].tolist() for each in guesses] == [[155, 353, 269], [89, 163, 148]]


def test_record_format_1():
    (record,), unreadable = read_records(DATA / "runs-v1.jsonl")
    assert (record.model, record.weights, record.new_tokens, unreadable) == ("v1", "int4", 6, 0)


def test_bench_journal_format_1(command, tmp_path):
    """It is a whole run, so resuming it asks nothing and only writes the report."""
    questions = [(1, ["Hello", "Why?"]), (2, ["long " * 400])]
    lines = [json.dumps({"question_id": n, "category": "qa", "turns": t}) for n, t in questions]
    (tmp_path / "q.jsonl").write_text("\n".join(lines))
    header, *entries = (DATA / "journal-v1.ndjson").read_text().splitlines(keepends=True)
    stored = json.loads(header)
    # Only the machine that began a run may resume it.
    with contextlib.closing(open_model(DATA / "bundle-v1", LoadOptions(threads=1)).backend) as cpu:
        stored["settings"] |= {"device": device_name(), "hardware": cpu.hardware}
    (tmp_path / "out").mkdir()
    (tmp_path / "out/journal.ndjson").write_text("".join([json.dumps(stored), "\n", *entries]))
    flags = ["--questions", tmp_path / "q.jsonl", "--drafters=racer@4", "--max-tokens=6"]
    flags += ["--threads=1", "--against", stored["settings"]["against"], "-o", tmp_path / "out"]
    done = command("bench", DATA / "bundle-v1", *flags)
    assert done.returncode == 0, done.stderr
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert round(summary["methods"]["racer@4"]["overall"]["tokens_per_s"], 1) == 2016.4
    assert summary["failed"] == {"server": "it answered with status 500"}
    assert [skip["question_id"] for skip in summary["skipped"]] == [2]
