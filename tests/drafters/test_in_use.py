"""Every drafter on a model: the tokens of plain decoding, and the files that drafters read."""

import numpy as np
import pytest

import edgespec
from edgespec.cli.app import run_command
from edgespec.drafters import stored
from edgespec.drafters.select import DRAFTERS, readers_of
from edgespec_export import export_bundle
from tests.support import checkpoints, commands
from tests.support.marks import exhaustive_only
from tests.support.targets import REPOSITORY

PROMPT = "The robot carries the box to the door. " * 3
# tests/heads has the others.
WITHOUT_HEADS = [name for name in DRAFTERS if name not in readers_of("draft_head")]
SAMPLINGS = [{"temperature": 0}, {"temperature": 0.6, "seed": 5, "repetition_penalty": 1.1}]


@pytest.fixture(scope="module")
def files(bundle, tmp_path_factory):
    folder = tmp_path_factory.mktemp("drafter-files")
    answer = edgespec.load(bundle).generate(PROMPT, max_tokens=60, temperature=0).text
    (folder / "text.txt").write_text(PROMPT + answer.replace("\0", ""), "utf-8")
    (folder / "prompts.jsonl").write_text(f'"{PROMPT}"\n"{"long " * 999}"\n')
    run_command(["datastore", str(bundle), str(folder / "text.txt"), "-o", str(folder / "corpus")])
    run_command(
        [
            "warm",
            str(bundle),
            "--prompts",
            str(folder / "prompts.jsonl"),
            "--max-tokens=60",
            "-o",
            str(folder / "state"),
        ]
    )
    return folder


@pytest.mark.parametrize("tree_size", [3, exhaustive_only(64), "auto"])
@pytest.mark.parametrize("name", WITHOUT_HEADS)
def test_every_drafter_gives_the_tokens_of_plain_decoding(bundles, files, name, tree_size):
    needs = {"datastore": files / "corpus"} if name in readers_of("datastore") else {}
    needs |= {"draft_model": bundles["fp16"]} if name == "draft-model" else {}
    plain = edgespec.load(bundles["int8"], drafter="none", context=130)
    with edgespec.load(
        bundles["int8"], drafter=name, tree_size=tree_size, context=130, **needs
    ) as model:
        for sampling in SAMPLINGS:
            for prompt in (PROMPT, "Hi", PROMPT):
                result = model.generate(prompt, **sampling)
                assert result.token_ids == plain.generate(prompt, **sampling).token_ids
    assert result.drafter == name
    if name == "draft-model":  # only the shared noise makes sampled drafts this good
        assert result.mean_accepted > 2


@pytest.mark.parametrize("name", [name for name in WITHOUT_HEADS if DRAFTERS[name].learns])
def test_a_warm_start_accepts_more(bundle, files, name):
    cold, warm = (
        edgespec.load(bundle, drafter=name, tree_size=16, drafter_state=state).generate(
            PROMPT, max_tokens=60
        )
        for state in (None, files / "state")
    )
    assert warm.token_ids == cold.token_ids
    assert warm.mean_accepted > 1.3 * cold.mean_accepted


def test_files_and_models_with_another_tokenizer_are_refused(bundle, files, tmp_path):
    pieces = checkpoints.save(tmp_path / "sp", tokenizer=checkpoints.save_sentencepiece_tokenizer)
    export_bundle(str(pieces), other := tmp_path / "other")
    for options in (
        {"drafter_state": files / "state"},
        {"drafter": "rest", "datastore": files / "corpus"},
        {"draft_model": bundle},
    ):
        with pytest.raises(edgespec.EdgespecError, match="another tokenizer"):
            edgespec.load(other, **options)


def test_a_damaged_or_newer_state_is_refused(bundle, files, tmp_path, monkeypatch):
    data, path = (files / "state").read_bytes(), tmp_path / "state"
    flipped = bytearray(data)
    flipped[len(data) // 2] ^= 1
    for damaged in (b"", data[:-30], flipped, (files / "corpus").read_bytes()):
        path.write_bytes(damaged)
        with pytest.raises(edgespec.DataError, match=r"cannot be used \(.+\); make it with"):
            edgespec.load(bundle, drafter_state=path)
    monkeypatch.setattr(stored, "FORMAT_VERSION", 0)
    with pytest.raises(edgespec.DataError, match="upgrade edgespec"):
        edgespec.load(bundle, drafter_state=files / "state")


def test_files_of_format_version_1_open():
    (transcript,) = stored.read_state(REPOSITORY / "tests/data/drafter-state-v1", "abc", 20)
    assert (transcript.tokens, transcript.prompt_tokens) == ([1, 2, 3], 2)
    assert transcript.predictions.ids[:, 0].tolist() == [2, 3, 4]
    np.testing.assert_allclose(transcript.predictions.probabilities[:, 0], 0.8)
    corpus = stored.read_datastore(REPOSITORY / "tests/data/datastore-v1", "abc", 20)
    assert corpus.find([1, 2]).count == 2


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--drafter=rest"], "edgespec datastore"),
        (["--drafter=draft-model"], "--draft-model"),
        (["--drafter=pld", "--drafter-state=x"], "would not be used"),
        (["--drafter-state=/no/such/state"], "Cannot read"),
    ],
)
def test_wrong_flags(command, bundle, flags, words):
    commands.assert_one_sentence(command("run", bundle, "Hi", *flags), words)


def test_another_file_is_never_overwritten(bundle, files):
    text = files / "text.txt"
    before = text.read_bytes()
    with pytest.raises(edgespec.DataError, match="would be lost"):
        run_command(["datastore", str(bundle), str(text), "-o", str(text)])
    assert text.read_bytes() == before


class Repeat(edgespec.Drafter):
    offset = 0

    def begin(self, history):
        self.root = history[-1]

    def extend(self, tokens):
        self.root = tokens[-1]

    def draft(self, budget):
        return edgespec.Tree.chain([self.root + self.offset] * budget)


def test_a_users_drafter_plugs_in_and_cannot_change_the_answer(bundle, monkeypatch):
    expected = edgespec.load(bundle, drafter="none").generate("Hi", max_tokens=20).token_ids
    model = edgespec.load(bundle, drafter=Repeat)
    assert model.generate("Hi", max_tokens=20).token_ids == expected
    monkeypatch.setattr(Repeat, "offset", 1)
    with pytest.raises(edgespec.OptionError, match="starts with token"):
        model.generate("Hi")


@pytest.mark.parametrize(
    ("prompt", "answer"), [([], [1]), ([1], [-1]), ([1], [10**9]), ("Hi", []), ([1], [2] * 130)]
)
def test_learning_refuses_what_the_model_could_not_have_said(bundle, prompt, answer):
    with edgespec.load(bundle, context=130) as model, pytest.raises(edgespec.PromptError):
        model.learn(prompt, answer)


def test_a_tree_too_small_for_lookahead_is_reported(bundle, caplog):
    edgespec.load(bundle, drafter="lookahead", tree_size=4).close()
    assert "below 8 rows" in caplog.text
