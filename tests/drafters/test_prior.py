"""The prior: its table against a plain dictionary, its fit, and its life in a bundle."""

import collections
import hashlib
import json
import shutil

import numpy as np
import pytest

import edgespec
from edgespec.bundle.reader import Bundle
from edgespec.drafters.adaptive import AdaptiveRacer, starting_weights
from edgespec.drafters.prior import Prior
from edgespec.drafters.transcript import Transcript
from edgespec.errors import TooLittleMemoryError
from edgespec.priming import study
from edgespec.priming.dialogues import Dialogue, read_dialogues
from edgespec.priming.fit import fitted_weights
from edgespec.priming.table import prior_entries
from tests.support import checkpoints
from tests.support.checkpoints import edit_manifest
from tests.support.commands import assert_one_sentence, in_process
from tests.support.drafters import predicting
from tests.support.marks import exhaustive_only
from tests.support.targets import REPOSITORY

VOCAB_SIZE = 60


def follower(tokens):
    """A model that needs three tokens of context."""
    return (7 * tokens[-1] + 3 * tokens[-2] + tokens[-3]) % 20


def dialogues(count):
    random = np.random.default_rng(0)
    for _ in range(count):
        tokens = random.integers(20, size=3).tolist()
        while len(tokens) < 60:
            tokens.append(follower(tokens) if random.random() < 0.8 else int(random.integers(20)))
        best = [0, 0, *(follower(tokens[:end]) for end in range(3, len(tokens) + 1))]
        yield Transcript(tokens, 3, predicting(best))


def first_guess(prior, history):
    drafter = AdaptiveRacer(VOCAB_SIZE, prior)
    drafter.begin(history)
    tree = drafter.draft(2)
    return tree.tokens[1], tree.chances[1]


def dialogues_of(bundle):
    return read_dialogues(bundle, manifest := Bundle(bundle).manifest, manifest.sizes.max_context)


def studied(bundle, seconds=60):
    return study.study(bundle, dialogues_of(bundle)[:3], seconds, lambda *_: None)


@pytest.fixture(scope="module")
def taught():
    texts = list(dialogues(400))
    return texts, Prior(fitted_weights(texts, [], VOCAB_SIZE), prior_entries(texts))


@pytest.fixture(scope="module")
def primed(checkpoint, tmp_path_factory):
    path = tmp_path_factory.mktemp("primed") / "bundle"
    assert in_process("export", checkpoint, "-o", path).returncode == 0
    return path


def test_a_new_drafter_knows_what_the_texts_showed(taught):
    texts, prior = taught
    for text in texts[:20]:
        history = [30, *text.tokens[20:23]]
        token, chance = first_guess(prior, history)
        assert token == follower(history)
        assert chance > 0.6


def test_the_fit_knows_that_an_unseen_context_is_a_guess(taught):
    assert first_guess(taught[1], [30, 31, 5])[1] < 0.3


def test_entries_hold_the_mean_predictions():
    texts = [Transcript([at, 40], 1, predicting([0, best])) for at, best in enumerate([10, 10, 20])]
    means = collections.Counter()
    for text in texts:
        ids, chances = text.predictions.ids[1].tolist(), text.predictions.probabilities[1]
        means.update(dict(zip(ids, 0.7 * chances / 3, strict=True)))
        means[ids[0]] += 0.3 / 3
    (entry,) = (e for e in prior_entries(texts).tolist() if (e[0] % 256, e[1] >> 8) == (3, 10))
    stored = {word >> 8: word % 256 / 255 for word in entry[1:]}
    assert list(stored)[:2] == [10, 20]
    assert stored == pytest.approx({token: means[token] for token in stored}, abs=0.003)


def test_only_answers_are_stored():
    text = Transcript([1, 2, 3, 4], 3, predicting([10, 20, 30, 40]))
    assert set(prior_entries([text])[:, 1] >> 8) == {0, 30, 40}


def test_a_dialogue_that_the_model_did_not_read_counts_as_it_was_written(taught):
    written = Dialogue([40, 41, 42, 43, 44, 45], 2).as_written()
    prior = Prior(taught[1].weights, prior_entries([written, Dialogue([7], 1).as_written()]))
    guesses = [first_guess(prior, list(range(40, end)))[0] for end in range(42, 46)]
    assert guesses == [42, 43, 44, 45]


def test_a_short_pass_still_stores_every_dialogue(bundle, tmp_path):
    manifest = Bundle(shutil.copytree(bundle, tmp_path / "b")).manifest
    study.write_prior(tmp_path / "b", manifest, seconds=1e-9, progress=lambda *_: None)
    last = dialogues_of(tmp_path / "b")[-1]
    drafter = AdaptiveRacer(manifest.sizes.vocab_size, Prior.read(tmp_path / "b/prior.bin"))
    rows, hits = range(last.prompt_tokens, len(last.tokens)), 0
    for row in rows:
        drafter.begin(last.tokens[row - 4 : row])
        hits += last.tokens[row] in drafter.draft(16).tokens[1:]
    assert hits > 0.8 * len(rows)


def test_rows_that_are_not_finite_are_left_out():
    text = Transcript([1, 2], 1, predicting([5, 5]))
    text.predictions.probabilities[:] = np.nan
    assert not prior_entries([text]).any()


def test_live_learning_evicts_nothing(taught):
    texts, prior = taught
    drafter, random = AdaptiveRacer(10**6, prior), np.random.default_rng(0)
    for _ in range(100):
        tokens = random.integers(100, 10**6 - 9, size=1000).tolist()
        drafter.begin(tokens)
        drafter.observe_prompt(0, tokens, predicting(tokens))
    drafter.begin(history := texts[0].tokens[20:23])
    assert follower(history) in drafter.draft(64).tokens


def test_ids_beyond_the_vocabulary_are_never_drafted():
    texts = [Transcript([1, 2], 1, predicting([5000, 5000]))]
    drafter = AdaptiveRacer(VOCAB_SIZE, Prior(starting_weights(), prior_entries(texts)))
    drafter.begin([1])
    assert drafter.draft(8).tokens == [1]


def test_a_stored_prior():
    prior = Prior.read(REPOSITORY / "tests/data/bundle-v2/prior.bin")
    token, chance = first_guess(prior, history := next(dialogues(1)).tokens[20:23])
    assert token == follower(history)
    assert chance > 0.5


def test_a_loaded_drafter_knows_the_models_predictions(primed):
    text = studied(primed)[1]
    rows, hits = range(text.prompt_tokens, len(text.tokens)), 0
    with edgespec.load(primed, tree_size=4) as model:
        for row in rows:
            model._decoder.drafter.begin(text.tokens[row - 3 : row + 1])
            hits += text.predictions.ids[row, 0] in model._decoder.drafter.draft(16).tokens[1:]
    assert hits > 0.8 * len(rows)


@pytest.mark.parametrize("temperature", [0, 1])
def test_the_prior_changes_no_token(primed, bundle, temperature):
    options = {"max_tokens": 60, "temperature": temperature, "seed": 1}
    with (
        edgespec.load(primed, tree_size=32) as warm,
        edgespec.load(bundle, drafter="none") as plain,
    ):
        assert warm.generate("Hi", **options).token_ids == plain.generate("Hi", **options).token_ids


def test_the_bundle_may_be_copied_over_while_it_runs(primed, tmp_path):
    with edgespec.load(shutil.copytree(primed, tmp_path / "b"), tree_size=8) as model:
        before = model.generate("Hi", max_tokens=9, temperature=0).token_ids
        (tmp_path / "b/prior.bin").write_bytes(b"")
        assert model.generate("Hi", max_tokens=9, temperature=0).token_ids == before


def test_only_a_bundle_with_a_prior_needs_a_later_release(primed, bundle):
    manifests = (json.loads((path / "manifest.json").read_bytes()) for path in (bundle, primed))
    assert [manifest["format_version"] for manifest in manifests] == [1, 2]


def test_one_pass_gives_each_dialogues_own_predictions(primed):
    transcripts = studied(primed)
    with edgespec.load(primed, backend="cpu") as model:
        for text in transcripts[1:3]:
            alone = model.learn(text.tokens[:1], text.tokens[1:]).predictions
            np.testing.assert_array_equal(text.predictions.ids, alone.ids)
    assert len(studied(primed, 1e-9)) == 1


def test_the_effort_goes_down_to_none(command, checkpoint, tmp_path):
    arguments = "export", checkpoint, "-o", tmp_path / "b", "--prior-seconds"
    assert_one_sentence(command(*arguments, -1), "prior-seconds")
    assert_one_sentence(command(*arguments, 86_401), "prior-seconds")
    assert command(*arguments, 0).returncode == 0
    assert not (tmp_path / "b/prior.bin").exists()


@pytest.mark.parametrize("error", [TooLittleMemoryError("Too little; free some."), MemoryError()])
def test_a_machine_too_small_for_the_pass_still_exports(checkpoint, error, tmp_path, monkeypatch):
    def refuse(*_):
        raise error

    monkeypatch.setattr(study.CpuBuilder, "open", refuse)
    done = in_process("export", checkpoint, "-o", tmp_path / "b")
    assert "no prior" in done.stderr
    assert {path.name for path in (tmp_path / "b").iterdir()} == {
        "manifest.json",
        *Bundle(tmp_path / "b").manifest.files.keys() - {"prior.bin"},
    }


@pytest.mark.parametrize("is_hidden", [False, True])
@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:100],
        lambda data: data[:-5],
        lambda data: b"X" + data[1:],
        lambda data: data[:64] + b"\xff" * 4 + data[68:],
    ],
)
def test_damage_is_reported_as_for_any_file(primed, damage, is_hidden, tmp_path):
    path = shutil.copytree(primed, tmp_path / "b") / "prior.bin"
    path.write_bytes(data := damage(path.read_bytes()))
    if is_hidden:
        files = json.loads((primed / "manifest.json").read_bytes())["files"]
        files[path.name] = {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}
        edit_manifest(path.parent, files=files)
    with pytest.raises(edgespec.BundleError, match=r"prior\.bin is damaged.*export it again"):
        edgespec.load(path.parent)


@pytest.mark.parametrize("family", ["gemma4_text", exhaustive_only("qwen3_5_text")])
def test_a_model_with_a_mapped_table_or_a_state_gets_its_prior(family, tmp_path):
    folder = checkpoints.save(tmp_path / "model", checkpoints.random_model(family))
    done = in_process("export", folder, "-o", tmp_path / "b", "--no-build")
    assert "prior.bin" in Bundle(tmp_path / "b").manifest.files, done.stderr
    text = studied(tmp_path / "b")[1]
    with edgespec.load(tmp_path / "b", backend="cpu", drafter="none") as model:
        alone = model.learn(text.tokens[:1], text.tokens[1:]).predictions
    np.testing.assert_array_equal(text.predictions.ids, alone.ids)
