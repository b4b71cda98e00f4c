"""The text that a target writes, and its stored states."""

import contextlib
import dataclasses
import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from edgespec.bench.questions import Question, read_questions
from edgespec.bundle.reader import Bundle
from edgespec.load_options import LoadOptions
from edgespec.loading import open_factory
from edgespec.opening import open_model
from edgespec.training import prompts
from edgespec.training.data_set import DataSet, unseen_prompts
from edgespec.training.states import States, starts_of
from edgespec.training.texts import Text, append_texts, is_held_out, read_texts
from edgespec.training.writer import Writer, without_loop
from edgespec_export import export_bundle
from tests.support import checkpoints


@contextlib.contextmanager
def writers(bundle, users=(), **options):
    with contextlib.closing(open_factory(bundle, LoadOptions(record=False, **options))) as factory:
        model = factory.model("none", None)
        yield lambda texts=(): Writer(model, factory.target, texts, users)


def attempts(writer, count):
    return [dataclasses.replace(t, seconds=0) for _ in range(count) for t in writer.attempt()]


def some_texts(count=5, kind="question", held_out=False):
    chance = random.Random(count)
    tails = (chance.choices(range(3, 400), k=chance.randint(9, 30)) for _ in range(count))
    return [Text(kind, "", [1, 5, 6, *tail], 6, held_out) for tail in tails]


def test_every_pattern_can_be_filled_and_none_is_a_benchmarks():
    chance = random.Random(0)
    kinds = json.loads(Path(prompts.__file__).with_name("patterns.json").read_bytes())
    made = {prompts.fill(kind, chance, "TEXT") for kind in kinds for _ in range(300)}
    assert len(made) > 1500
    assert not [prompt for prompt in made if "{" in prompt]
    assert not made & {turn for question in read_questions(None) for turn in question.turns}
    assert "TEXT" in prompts.fill("reading", chance, "TEXT")


def test_resumed_writing_gives_the_same_texts(bundle):
    with writers(bundle) as writer:
        whole = attempts(writer(), 40)
        start = [text for text in whole if text.number < 25]
        assert start + attempts(writer(start), 15) == whole
    kinds = {"question", "exercise", "passage", "reading", "follow_up", "opening", "dialogue"}
    assert {text.kind for text in whole} == kinds
    assert all(text.answer for text in whole)


def test_a_users_conversation_is_answered_greedily_once_and_then_sampled(bundle):
    with writers(bundle, [Question(1, "x", ("Hello", "And then?"))]) as writer:
        texts = [text for text in attempts(writer(), 3) if text.kind == "user"]
    assert [text.asked for text in texts] == ["Hello", "And then?"] * 3
    assert len({tuple(text.answer) for text in texts[::2]}) == 3
    assert texts[1].prompt_tokens > texts[0].prompt_tokens + 10
    assert {text.held_out for text in texts} == {is_held_out("Hello")}


def test_a_model_without_a_template_and_with_a_short_context_writes_too(tmp_path):
    def tokenizer(folder):
        checkpoints.save_byte_level_tokenizer(folder, None)

    source = checkpoints.save(tmp_path / "base", tokenizer=tokenizer)
    export_bundle(str(source), tmp_path / "bundle", "int8")
    with writers(tmp_path / "bundle", context=40) as writer:
        texts = attempts(writer(), 20)
    assert len(texts) > 20
    assert all(0 < text.prompt_tokens < len(text.tokens) <= 40 for text in texts)


def test_a_loop_is_cut():
    plain = list(range(100))
    assert without_loop(plain) == plain
    assert without_loop([*plain[:10], *[7, 8, 1] * 50]) == [*plain[:10], *[7, 8, 1] * 9]


@pytest.mark.parametrize("lost", [1, 20])
def test_an_unfinished_line_is_dropped(tmp_path, lost):
    path, texts = tmp_path / "texts.jsonl", some_texts()
    append_texts(path, texts)
    path.write_bytes(path.read_bytes()[:-lost])
    assert read_texts(path) == texts[:-1]
    append_texts(path, texts[-1:])
    assert read_texts(path) == texts


def test_states_are_those_of_transformers_after_any_interruption(bundles, checkpoint, tmp_path):
    texts, taps, states = some_texts(), (0, 1), States(tmp_path, 72)
    target = open_model(bundles["fp32"], LoadOptions(), taps)
    with contextlib.closing(target.backend) as backend:
        assert list(states.extend(backend, taps, [*texts[:4], *some_texts(2)]))[-1] == 6
        # The last texts were lost, and one file ends inside a row of the second text.
        states.trim(texts[:4])
        torn = tmp_path / "tap-1.bf16"
        torn.write_bytes(torn.read_bytes()[: (starts_of(texts)[1] + 2) * 144 + 7])
        assert states.covered(texts, taps) == 1
        assert list(states.extend(backend, taps, texts)) == [2, 3, 4, 5]
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    with torch.no_grad():
        runs = [model(torch.tensor([text.tokens]), output_hidden_states=True) for text in texts]
    for tap in taps:
        stored = torch.from_numpy(np.array(states.read(tap))).view(torch.bfloat16).float()
        expected = torch.cat([run.hidden_states[tap][0] for run in runs])
        # bfloat16 has 8 bits, and the KV cache is float16.
        torch.testing.assert_close(stored, expected, rtol=2**-8, atol=5e-3)


def test_the_users_texts_weigh_most_and_held_out_ones_are_apart(bundle, fresh_home):
    held_out = some_texts(3, "dialogue", True) + some_texts(2, "passage", True)
    texts = some_texts(40) + some_texts(4, "user") + held_out + some_texts(1, "user", True)
    data = DataSet(Bundle(bundle), [], ()).data(texts)
    of_start = dict(zip(starts_of(texts), texts, strict=False))
    users = sum(e.answer_tokens for e in data.training if of_start[e.start].kind == "user")
    assert 0.5 < users / sum(e.answer_tokens for e in data.training) < 0.6
    assert not any(of_start[example.start].held_out for example in data.training)
    assert len(data.held_out) == 6
    assert unseen_prompts(texts) == [text.tokens[:6] for text in (texts[-1], *held_out[3:])]
