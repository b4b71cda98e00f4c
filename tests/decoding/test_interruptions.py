"""Answers that take the model from each other, at any step or chunk of a prefill."""

import random
import threading
from ctypes import c_int32

import pytest

import edgespec
from edgespec.backends.base import KV_BLOCK_TOKENS
from edgespec.backends.cpu.backend import CpuBackend
from edgespec.decoding import prefix_cache
from tests.support import checkpoints
from tests.support.heads import random_head
from tests.support.marks import exhaustive_only

LONG = checkpoints.TEXT[:700]
NEVER = threading.Event()


def steps(model, prompt, caller="a", preempting=None, **options):
    options = {"max_tokens": 20, "temperature": 1, "seed": 1, "logprobs": 0} | options
    generation = model.input_processor.make(prompt, None, False, options)
    return model.steps(generation, NEVER, caller, 32, preempting)


def interleaved(streams, chance):
    results = {}
    while len(results) < len(streams):
        index = chance.choice([i for i in range(len(streams)) if i not in results])
        if result := next(streams[index]).result:
            results[index] = result
    return [results[index] for index in range(len(streams))]


def blocks_of(model):
    return len(model._decoder.prefixes._by_age) + len(model._decoder.prefixes._free)


@pytest.fixture
def prefilled(monkeypatch):
    """The lengths of the chunks."""
    lengths, prefill = [], CpuBackend.prefill

    def counting(backend, tokens, *arguments, **options):
        lengths.append(len(tokens))
        return prefill(backend, tokens, *arguments, **options)

    monkeypatch.setattr(CpuBackend, "prefill", counting)
    return lengths


@pytest.mark.parametrize("megabytes", [0, 1])
def test_answers_are_unchanged_and_no_prompt_is_computed_twice(bundle, prefilled, megabytes):
    model = edgespec.load(bundle, prefix_cache_mb=megabytes, tree_size=8)
    schema = {"type": "array", "items": {"type": "integer"}, "minItems": 5}
    asked = [(LONG, "a", {}), (LONG + "Why?", "a", {"schema": schema}), ("Stop.", "b", {})]
    plain, blocks = edgespec.load(bundle, drafter="none"), blocks_of(model)
    alone = [[*steps(plain, p, c, **o)][-1].result.logprobs for p, c, o in asked]
    for seed in range(5):
        model.forget_cache()
        prefilled.clear()
        results = interleaved([steps(model, p, c, **o) for p, c, o in asked], random.Random(seed))
        assert [result.logprobs for result in results] == alone
        assert sum(prefilled) == sum(r.prompt_tokens - r.cached_tokens for r in results)
        assert (max(prefilled), blocks_of(model)) == (32, blocks)


@pytest.mark.parametrize("method", [None, "eagle"])
def test_under_cactus_not_even_the_drafts_change(bundle, tmp_path, method):
    head = method and random_head(tmp_path / "head", method, bundle)
    model = edgespec.load(bundle, draft_head=head, tree_size=8)
    prompts = [LONG, LONG[:300]]
    alone = [[*steps(model, prompt, cactus_delta=1)][-1].result for prompt in prompts]
    for seed in range(3):
        streams = [steps(model, prompt, "a", c_int32(1), cactus_delta=1) for prompt in prompts]
        results = interleaved(streams, random.Random(seed))
        assert [(r.token_ids, r.steps) for r in results] == [(r.token_ids, r.steps) for r in alone]


@pytest.mark.parametrize(
    "method", [None, "eagle", *map(exhaustive_only, ["medusa", "dflash", "kangaroo"])]
)
def test_steps_that_are_broken_off_change_nothing(bundle, tmp_path, method):
    head = method and random_head(tmp_path / "head", method, bundle)
    model, chance = edgespec.load(bundle, draft_head=head, tree_size=8), random.Random(0)
    schema = {"type": "array", "items": {"type": "integer"}, "minItems": 5}
    for options in ({}, {"schema": schema}):
        alone = [*steps(model, LONG, "other", **options)][-1].result
        model.forget_cache()
        for chunk in steps(model, LONG, preempting=(flag := c_int32()), **options):
            assert not (flag.value and chunk.token_ids)
            if flag.value and chance.random() < 0.5:
                model.generate("Stop.", max_tokens=2)
            flag.value = chance.random() < 0.5
        assert chunk.result.logprobs == alone.logprobs


def test_an_answer_that_is_left_gives_its_memory_back(bundle):
    model = edgespec.load(bundle, drafter="none")
    stream = model.stream(LONG)
    next(stream)
    model.generate("Stop.", max_tokens=1)
    assert blocks_of(model) >= 3
    stream.close()
    model.generate("Go on.", max_tokens=1)
    assert blocks_of(model) == 0


def test_without_memory_an_interrupted_answer_is_computed_again(bundle, monkeypatch, prefilled):
    model = edgespec.load(bundle, drafter="none")
    alone = [*steps(model, LONG, "other")][-1].result
    monkeypatch.setattr(prefix_cache, "available_memory", lambda: 10**6)
    prefilled.clear()
    stream = steps(model, LONG)
    while not next(stream).token_ids:
        pass
    model.generate("Stop.", max_tokens=1)
    assert [*stream][-1].result.logprobs == alone.logprobs
    assert sum(prefilled) > 2 * alone.prompt_tokens > 4 * KV_BLOCK_TOKENS
