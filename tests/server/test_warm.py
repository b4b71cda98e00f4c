"""What a server has from its first second: warm prompts, and what its drafters had learnt."""

import json
import signal

import numpy as np
import pytest

import edgespec
from edgespec.decoding import lessons
from edgespec.drafters import stored
from edgespec.errors import OptionError
from edgespec.server.learning import KeptLearning
from edgespec.server.warm_prompts import read_warm_prompts, warm
from edgespec_export import export_bundle
from tests.support import checkpoints
from tests.support.heads import random_head
from tests.support.server import HELLO, Server
from tests.support.targets import REPOSITORY

TEXT = checkpoints.TEXT[:500]
SYSTEM = [{"role": "system", "content": TEXT}]
TOOLS = [{"function": {"parameters": {"type": "object"}, "name": "move"}, "type": "function"}]


def test_a_restart_keeps_warm_prompts_and_each_callers_learning(bundle, tmp_path):
    prompts = [{"system": TEXT}, {"system": "Drive.", "tools": TOOLS}]
    (tmp_path / "warm.json").write_text(json.dumps(prompts), encoding="utf-16")
    keys = 'port = 0\nwarm_prompts = "warm.json"\nkeep_learning = true\ntruncation = "auto"'
    (tmp_path / "config.toml").write_text(keys)
    flags = ["--config", tmp_path / "config.toml", "--tree-size=16"]

    def ask(server, user, messages=SYSTEM + HELLO, **fields):
        answer = server.post(messages=messages, user=user, max_tokens=40, temperature=0, **fields)
        usage = answer.json()["usage"]
        computed = usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]
        assert computed < 30 < usage["prompt_tokens"] / 3
        return answer.json()["edgespec"]["steps"]

    with Server(tmp_path, bundle, *flags) as server:
        cold = ask(server, "a")
        ask(server, "c", [{"role": "system", "content": "Drive."}, *HELLO], tools=TOOLS)
        statuses = [server.post(messages=HELLO * 99, truncation=t) for t in (None, "disabled")]
        assert [response.status_code for response in statuses] == [200, 400]
        assert not list(tmp_path.glob("edgespec/learning*"))
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait() == 0
    (saved,) = tmp_path.glob("edgespec/learning*")
    assert saved.stat().st_mode & 0o777 == 0o600
    with Server(tmp_path, bundle, *flags) as server:
        assert ask(server, "a") < cold == ask(server, "b")


def test_nothing_is_learnt_for_keeps_by_default(server):
    server.chat()
    assert not list(server.folder.glob("edgespec/learning*"))


@pytest.mark.parametrize(("megabytes", "method"), [(0, None), (1, None), (0, "eagle")])
def test_a_warm_prompt_is_never_evicted_and_changes_no_answer(bundle, tmp_path, megabytes, method):
    head = method and random_head(tmp_path / "head", method, bundle)
    model = edgespec.load(bundle, prefix_cache_mb=megabytes, draft_head=head, tree_size=4)
    options = {"max_tokens": 8, "logprobs": 0}
    cold, tokens = model.generate(SYSTEM + HELLO, **options), model.warm(SYSTEM)
    for number in range(8):
        model.generate(checkpoints.TEXT[number * 99 :][:900], max_tokens=1, caller="other")
        if number == 5:
            model.check()
        result = model.generate(SYSTEM + HELLO, caller=str(number), **options)
        assert (result.cached_tokens, result.logprobs) == (tokens - bool(head), cold.logprobs)


def test_a_template_that_puts_the_system_prompt_into_the_users_turn(tmp_path):
    template = "{% for m in messages %}{{ m.content }}\n{% endfor %}<|im_start|>"
    folder = checkpoints.save(tmp_path / "model")
    checkpoints.save_byte_level_tokenizer(folder, template)
    export_bundle(str(folder), tmp_path / "bundle", "fp32")
    model = edgespec.load(tmp_path / "bundle", drafter="none")
    tokens = model.warm(SYSTEM)
    model.forget_cache()
    assert model.generate(SYSTEM + HELLO, max_tokens=1, caller="a").cached_tokens == tokens
    guess = [{"role": "system", "content": TEXT[:-9]}]
    assert model.generate(guess + HELLO, max_tokens=1, caller="b").cached_tokens % 128 == 0


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (None, "Cannot read"),
        ("You are a guide.", "is not JSON"),
        ('["You are a guide."]', "prompt 1 of .* write it as"),
        ('[{}, {"sytem": "a"}]', "prompt 2 of .*'sytem'"),
        ('{"system": 5}', "system is not text"),
        ('{"tools": [{"name": "a"}]}', "tools.0"),
        ('{"system": "\\ud800"}', "prompt 1 of"),
        (json.dumps([{}] * 65), "at most 64"),
        (json.dumps({"system": "q " * 500}), r"has 1\d+ tokens.*context of 700"),
    ],
    ids=range(9),
)
def test_a_mistake_in_the_file_is_named(bundle, tmp_path, text, words):
    path = tmp_path / "warm.json"
    if text:
        path.write_text(text)
    with pytest.raises(OptionError, match=f"warm_prompts: .*{words}"):
        warm(edgespec.load(bundle, drafter="none"), path, read_warm_prompts(path))


@pytest.mark.parametrize("options", [{}, {"schema": {"type": "array", "minItems": 9}}])
def test_a_lesson_is_what_the_model_predicts_for_the_text(bundle, options):
    model = edgespec.load(bundle, tree_size=16)
    kept = model.keep_lessons({})
    result = model.generate("Why?", max_tokens=40, temperature=0, caller="a", **options)
    ((lesson,),) = kept.by_caller().values()
    assert lesson.tokens[result.prompt_tokens :] == result.token_ids
    expected = model.learn(lesson.tokens[: lesson.prompt_tokens], result.token_ids).predictions
    np.testing.assert_array_equal(lesson.predictions.ids[:-1], expected.ids[:-1])


def test_lessons_are_bounded(bundle, monkeypatch):
    monkeypatch.setattr(lessons, "MOST_KEPT_TOKENS", 100)
    model = edgespec.load(bundle, tree_size=4)
    kept = model.keep_lessons({})
    for number, caller in enumerate("abcde" + "f" * 9):
        model.generate(f"{number}?", max_tokens=20, caller=caller)
    assert list(kept.by_caller()) == list("cdef")
    assert 50 < sum(len(lesson.tokens) for lesson in kept.by_caller()["f"]) <= 100


@pytest.mark.usefixtures("fresh_home")
def test_only_news_is_written_and_a_damaged_file_is_replaced(bundle, caplog):
    model, learning = edgespec.load(bundle, tree_size=4), KeptLearning()
    learning.restore(model)
    learning.save()
    assert not learning._path.exists()
    learning._path.parent.mkdir(parents=True, exist_ok=True)
    learning._path.write_bytes(b"PK torn")
    learning.restore(model)
    assert "starts without" in caplog.text
    model.generate("Why?", max_tokens=9, caller="a")
    learning.save()
    written = learning._path.stat().st_ino
    learning.save()
    assert learning._path.stat().st_ino == written
    assert list(stored.read_learning(learning._path, model.tokenizer.fingerprint, 999)) == ["a"]


def test_the_first_format_of_learning_opens():
    kept = stored.read_learning(REPOSITORY / "tests/data/learning-v1.npz", "tokenizer", 20)
    assert {caller: [t.tokens for t in own] for caller, own in kept.items()} == {
        "a": [[1, 2, 3], [4, 5, 6]],
        "b": [[1, 2, 3]],
    }
