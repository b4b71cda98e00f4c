import random

import pytest

import edgespec
from edgespec.backends.base import KV_BLOCK_TOKENS
from tests.support import checkpoints

SYSTEMS = [checkpoints.TEXT[start : start + 650] for start in (0, 700, 1400)]


def test_callers_who_take_turns_keep_their_system_prompts(bundle):
    model, fresh = edgespec.load(bundle, prefix_cache_mb=5), edgespec.load(bundle)
    for turn, question in enumerate(["Why?", "How?", "When?"]):
        for system in SYSTEMS:
            result = model.generate(question, system=system, max_tokens=9, logprobs=0)
            fresh.forget_cache()
            assert (
                result.logprobs
                == fresh.generate(question, system=system, max_tokens=9, logprobs=0).logprobs
            )
            assert result.prompt_tokens > 2 * KV_BLOCK_TOKENS
            assert (result.prompt_tokens - result.cached_tokens < 20) == (turn > 0)
    model.forget_cache()
    assert model.generate("Why?", system=SYSTEMS[0], max_tokens=1).cached_tokens == 0


@pytest.mark.parametrize("blocks", [0, 1, 3, 8, 40])
def test_any_order_of_prompts_under_any_limit_gives_the_same_answers(bundle, blocks):
    model, fresh = edgespec.load(bundle, tree_size=8), edgespec.load(bundle, drafter="none")
    decoder, chance = model._decoder, random.Random(blocks)
    limit = blocks * decoder.backend.kv_block_bytes() + 5
    decoder.prefixes = type(decoder.prefixes)(decoder.backend, limit)
    for _ in range(40):
        prompt = "".join(chance.choice(SYSTEMS)[: chance.choice([1, 300, 400])] for _ in range(2))
        options = {"raw": True, "max_tokens": chance.choice([1, 30]), "logprobs": 0}
        fresh.forget_cache()
        assert (
            model.generate(prompt, **options).logprobs == fresh.generate(prompt, **options).logprobs
        )
        assert len(decoder.prefixes._by_age) + len(decoder.prefixes._free) == blocks
    assert decoder.prefixes.bytes <= limit


def test_the_least_recently_used_prompt_goes_first(bundle):
    model = edgespec.load(bundle)
    decoder = model._decoder
    decoder.prefixes = type(decoder.prefixes)(decoder.backend, 2 * decoder.backend.kv_block_bytes())

    def is_cached(name):
        return model.generate(name * 30, raw=True, max_tokens=1).cached_tokens > 0

    assert "".join(name for name in "#$#%#&#$" if is_cached(name)) == "###"


@pytest.mark.parametrize("size", [-1, "all", 1.5, 10**9])
def test_a_size_that_cannot_be(bundle, size):
    with pytest.raises(edgespec.EdgespecError, match="prefix_cache_mb"):
        edgespec.load(bundle, prefix_cache_mb=size)
