"""Seeded damage to every file that we read, and wild arguments to the native library.

Each must give one of our errors, or work. `--fuzz-rounds` makes the search longer.
"""

import contextlib
import dataclasses
import hashlib
import json
import random
import re
import shutil

import numpy as np
import pytest

import edgespec
from edgespec import head_import
from edgespec.bench.questions import read_questions
from edgespec.device import records
from edgespec.native import binding
from edgespec.opening import open_bundle, open_tokenizer
from edgespec.server.settings import read_settings
from edgespec.storage.paths import cache_home
from edgespec.tree import TOP_K, Predictions, Tree
from edgespec_export.config import parse_config
from tests.support import heads
from tests.support.checkpoints import config_of, edit_manifest
from tests.support.graphs import VOCAB_SIZE, RandomModel
from tests.support.marks import exhaustive_only
from tests.support.pictures import noise
from tests.support.targets import REPOSITORY

pytestmark = pytest.mark.usefixtures("fresh_home")

DATA = REPOSITORY / "tests/data"
_TEXT_VALUE = re.compile(rb'"[^"\n]*"|-?\d[\d.e+-]*|true|false|null')
_WORDS = [b"-1", b"0", b"1e999", b"NaN", b"null", b"[]", b"{}", b'""', b"true", b'"\\ud800"']
_WORDS += [b"9" * 30, b"9" * 400, b"9" * 5000, b"[" * 5000, b"0.5"]
_NUMBERS = [-(2**31), -1, 0, 1, 2, 7, 63, 64, 65, 128, 513, VOCAB_SIZE, 2**31 - 1, 2**32, 2**63]


@pytest.fixture
def rounds(request):
    return request.config.getoption("fuzz_rounds")


def mutations(whole, rounds):
    for seed in range(rounds):
        chance, data = random.Random(seed), bytearray(whole)
        start = chance.randrange(len(data))
        kind = chance.choice(["byte", "byte", "value", "value", "value", "cut", "zero", "repeat"])
        if kind == "value" and whole[:100].isascii() and (found := _TEXT_VALUE.search(data, start)):
            data[found.start() : found.end()] = chance.choice(_WORDS)
        elif kind == "cut":
            del data[start:]
        elif kind == "zero":
            data[start : start + 16] = bytes(len(data[start : start + 16]))
        elif kind == "repeat":
            data[start:start] = data[start : start + 16]
        else:
            data[start] = chance.randrange(256)
        yield bytes(data)


def answer(bundle, **options):
    with edgespec.load(bundle, threads=1, record=False, **{"tree_size": 4, **options}) as model:
        return model.generate("Hello", max_tokens=4, temperature=0).token_ids


def refusals(path, whole, rounds, use):
    refused = 0
    for data in mutations(whole, rounds):
        path.write_bytes(data)
        try:
            use()
        except edgespec.EdgespecError:
            refused += 1
    return refused


def hidden_damage_refusals(bundle, name, rounds, ask):
    files = json.loads((bundle / "manifest.json").read_text())["files"]

    def use():
        data = (bundle / name).read_bytes()
        entry = {name: {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}}
        with contextlib.suppress(ValueError, RecursionError):
            edit_manifest(bundle, **{"files": files | entry} if name in files else {})
        ask(bundle)

    return refusals(bundle / name, (bundle / name).read_bytes(), rounds, use)


@pytest.mark.parametrize(
    "name", ["manifest.json", "model.onnx", "weights.bin", "tokenizer.json", "chat_template.jinja"]
)
def test_a_bundle_whose_checksums_hide_the_damage(name, rounds, tmp_path):
    bundle = shutil.copytree(DATA / "bundle-v1", tmp_path / "bundle")
    assert hidden_damage_refusals(bundle, name, rounds, answer) > 0


def answer_about_a_picture(bundle):
    with edgespec.load(bundle, drafter="none", threads=1, record=False) as model:
        model.generate("Hello", images=[noise()], image_detail="low", max_tokens=2)


@pytest.mark.parametrize("family", ["qwen", exhaustive_only("gemma")])
def test_the_vision_section_of_a_manifest(family, rounds, tmp_path):
    bundle = shutil.copytree(DATA / f"vision-v3-{family}", tmp_path / "bundle")
    whole = json.dumps(json.loads((bundle / "manifest.json").read_text())["vision"]).encode()

    def use():
        try:
            edit_manifest(bundle, vision=json.loads((tmp_path / "vision").read_bytes()))
        except (ValueError, RecursionError):
            return
        answer_about_a_picture(bundle)

    assert refusals(tmp_path / "vision", whole, rounds, use) > 0


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["encoder.json", "encoder.bin", "model.onnx"])
def test_a_vision_bundle_whose_checksums_hide_the_damage(name, rounds, tmp_path):
    bundle = shutil.copytree(DATA / "vision-v3-qwen", tmp_path / "bundle")
    assert hidden_damage_refusals(bundle, name, rounds, answer_about_a_picture) > 0


@pytest.mark.parametrize(
    ("method", "name"),
    [
        ("eagle3", "manifest.json"),
        ("dspark", "manifest.json"),
        ("kangaroo", "manifest.json"),
        *(exhaustive_only(method, "weights.bin") for method in ("eagle3", "dspark", "kangaroo")),
        *(exhaustive_only(method, "manifest.json") for method in ("eagle", "medusa")),
    ],
)
def test_a_draft_head_never_changes_the_answer(method, name, bundle, rounds, tmp_path):
    head = heads.random_head(tmp_path / "head", method, bundle, vocabulary=99)
    expected, whole, outcomes = answer(bundle), (head / name).read_bytes(), set()
    for data in mutations(whole, rounds):
        (head / name).write_bytes(data)
        files = {name: {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}}
        with contextlib.suppress(ValueError, RecursionError):
            edit_manifest(head, **{"files": files} if name == "weights.bin" else {})
        try:
            drafter = "dflash" if method == "dspark" else method
            assert answer(bundle, draft_head=head, drafter=drafter) == expected
            outcomes.add("worked")
        except edgespec.EdgespecError:
            outcomes.add("refused")
    assert outcomes == {"worked", "refused"}


@pytest.mark.parametrize(
    "method", ["eagle3", *map(exhaustive_only, ["eagle", "medusa", "dflash", "dspark", "kangaroo"])]
)
def test_a_draft_heads_config(method, bundle, rounds, tmp_path, monkeypatch):
    monkeypatch.setattr(head_import, "_SCORED_TOKENS", 1)
    folder = heads.random_checkpoint(tmp_path / "source", method, bundle, vocabulary=99)
    path = folder / "config.json"

    def use():
        head_import.import_head(str(folder), bundle, tmp_path / "head", trusted=True)

    assert refusals(path, path.read_bytes(), rounds // 2, use) > 0


@pytest.mark.parametrize("family", ["gemma", exhaustive_only("qwen")])
def test_a_bundles_own_head_never_changes_the_answer(family, rounds, tmp_path):
    bundle = shutil.copytree(DATA / f"bundle-v3-{family}", tmp_path / "bundle")
    expected, path = answer(bundle, drafter="none"), bundle / "draft-head/manifest.json"
    for data in mutations(path.read_bytes(), rounds):
        path.write_bytes(data)
        with contextlib.suppress(ValueError, RecursionError):
            edit_manifest(path.parent)
        assert answer(bundle) == expected


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "gemma3_text", "gemma4_text", "lfm2"])
def test_the_config_of_a_hybrid_family(family, rounds, tmp_path):
    """Each field in turn would take too long, so a sample of fields and wrong values."""
    fields, chance, refused = config_of(family).to_diff_dict(), random.Random(0), 0
    wrong = [None, 0, -1, 1.5, 10**12, True, "x", [], [0], [[]], {}, {"1": 1}, {"x": {}}]
    for _ in range(2 * rounds):
        try:
            own, config = parse_config(fields | {chance.choice(list(fields)): chance.choice(wrong)})
            own.blueprint(config, config.vocab_size)
        except edgespec.EdgespecError:
            refused += 1
    assert 0 < refused < 2 * rounds


def test_a_damaged_cache_never_changes_the_answer(rounds):
    expected = answer(DATA / "bundle-v1", tree_size="auto")
    paths = [path for path in cache_home().rglob("*") if path.is_file() and path.stat().st_size]
    assert len(paths) >= 5
    for path in paths:
        for data in mutations(path.read_bytes(), rounds // 4):
            path.write_bytes(data)
            assert answer(DATA / "bundle-v1", tree_size="auto") == expected


@pytest.mark.parametrize(
    ("name", "option", "drafter"),
    [
        ("drafter-state-v1", "drafter_state", "racer-adaptive"),
        ("drafter-state-v1", "drafter_state", "racer"),
        ("datastore-v1", "datastore", "rest"),
    ],
)
def test_a_drafters_arrays_never_change_the_answer(name, option, drafter, rounds, tmp_path):
    expected, refused = answer(DATA / "bundle-v1"), 0
    fingerprint = open_tokenizer(open_bundle(DATA / "bundle-v1")).fingerprint
    for seed in range(rounds):
        chance = random.Random(seed)
        with np.load(DATA / name) as stored:
            arrays = dict(stored, tokenizer=np.array(fingerprint))
        key = chance.choice([key for key, array in arrays.items() if array.ndim])
        array = arrays[key]
        wrong = [np.nan, np.inf, -1, 1e30] if array.dtype.kind == "f" else _NUMBERS[:-2]
        array.flat[chance.randrange(array.size)] = chance.choice(wrong)
        arrays[key] = chance.choice([array, array, array, array[1:], array.T, array.astype(str)])
        np.savez(tmp_path / "file.npz", **arrays)
        try:
            options = {"drafter": drafter, option: tmp_path / "file.npz"}
            assert answer(DATA / "bundle-v1", **options) == expected
        except edgespec.DataError:
            refused += 1
    assert 0 < refused < rounds


def test_a_configuration(rounds, tmp_path):
    path, whole = tmp_path / "edgespec.toml", (DATA / "config-v1.toml").read_bytes()
    assert refusals(path, whole, 10 * rounds, lambda: read_settings(path, {}, {})) > 0


def test_questions(rounds, tmp_path):
    path, line = tmp_path / "q.jsonl", b'{"question_id": 1, "category": "qa", "turns": ["Hi"]}\n'
    assert refusals(path, line, 10 * rounds, lambda: read_questions(path)) > 0


def test_run_records(rounds, tmp_path):
    skipped = 0
    for data in mutations((DATA / "runs-v1.jsonl").read_bytes(), 10 * rounds):
        (tmp_path / "runs.jsonl").write_bytes(data)
        kept, damaged = records.read_records(tmp_path / "runs.jsonl")
        json.dumps(list(map(dataclasses.asdict, records.summarise(kept))), allow_nan=False)
        skipped += damaged
    assert skipped > 0


class Arguments:
    """Mostly sound, so that calls get past their first check."""

    def __init__(self, seed):
        self.chance = random.Random(seed)

    def number(self, end):
        is_wild = self.chance.random() < 0.03
        return self.chance.choice(_NUMBERS) if is_wild else self.chance.randrange(end)

    def real(self):
        return self.chance.choice([0, 0, 0.5, 0.9, 1, 1, 1e-300, 1e300, -1, np.nan, np.inf])

    def tokens(self):
        return [self.number(8) for _ in range(self.number(12) % 600)]

    def tree(self):
        tokens = self.tokens()
        return Tree(tokens, [self.number(row) if row else -1 for row in range(len(tokens))])

    def predictions(self, rows):
        ids = [[self.chance.randrange(8) for _ in range(TOP_K)] for _ in range(rows)]
        ids = np.array(ids, np.int32).reshape(rows, TOP_K)
        ids[:1, 0] = self.number(8) % 2**31
        return Predictions(ids, np.full(ids.shape, min(self.real(), 1e30) / 8, np.float32))


def call_at_random(calls, chance, count):
    """Each call must have worked, and have been refused, at some time."""
    outcomes = set()
    for _ in range(count):
        index = chance.randrange(len(calls))
        try:
            calls[index]()
            outcomes.add((index, "worked"))
        except ValueError:
            outcomes.add((index, "refused"))
    assert len(outcomes) == 2 * len(calls)


def test_wild_calls_to_the_model(rounds, tmp_path):
    a = Arguments(0)
    model = RandomModel(tmp_path, 8).add_attention().add_mlp().finish()
    backend = model.backend(binding.supported_isas()[0], context=140)
    kv_block = np.zeros(backend.kv_block_bytes(), np.uint8)
    calls = [
        lambda: backend.verify(a.tree()),
        lambda: backend.prefill(a.tokens(), a.number(3)),
        lambda: backend.keep(range(a.number(4) % 600)),
        lambda: backend.rewind(a.number(140)),
        lambda: backend.logits(a.number(4)),
        lambda: backend.save_kv_block(a.number(2), kv_block),
        lambda: backend.restore_kv_block(a.number(150), kv_block),
    ]
    call_at_random(calls, a.chance, 50 * rounds)


def test_wild_calls_to_the_drafters(rounds):
    a = Arguments(0)
    racer = binding.Racer(VOCAB_SIZE, 4, 50)
    prior = np.random.default_rng(0).integers(2**32, size=(99, 8), dtype=np.uint32)
    adaptive = binding.Adaptive(VOCAB_SIZE, np.zeros(binding.CHANCE_WEIGHTS, np.float32), prior)
    calls = [
        lambda: racer.begin(a.tokens()),
        lambda: racer.extend(a.tokens()),
        lambda: racer.observe(tokens := a.tokens(), a.predictions(len(tokens)).ids),
        lambda: racer.draft(a.number(66)),
        lambda: adaptive.begin(a.tokens(), a.real(), a.number(9), a.number(9)),
        lambda: adaptive.extend(a.tokens()),
        lambda: adaptive.observe_prompt(a.number(6), a.predictions(a.number(6) % 600)),
        lambda: adaptive.observe(tree := a.tree(), a.predictions(len(tree))),
        lambda: adaptive.draft(a.number(66)),
    ]
    call_at_random(calls, a.chance, 50 * rounds)


def test_wild_calls_to_the_sampler(rounds):
    a = Arguments(0)

    def sample():
        logits = np.float32([min(a.real(), 1e38) for _ in range(a.number(9) % 600)])
        reals = [a.real() for _ in range(4)]
        sampling = binding.SamplingRecord(a.number(9), *reals, a.number(5))
        penalised = np.int32([a.number(3) % 2**31 for _ in range(a.chance.randrange(2))])
        token = binding.sample(logits, sampling, a.number(9), penalised, a.tokens()[:2], a.real())
        assert 0 <= token < len(logits)

    call_at_random([sample], a.chance, 200 * rounds)
