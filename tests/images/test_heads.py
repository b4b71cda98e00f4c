"""Draft heads share the buffer of hidden states with an image's rows."""

from unittest import mock

import pytest

import edgespec
from edgespec.drafters.select import drafters_for
from edgespec.heads.base import DraftHead
from tests.images.test_families import ASK, CHAT
from tests.support import heads, own_heads
from tests.support.marks import exhaustive_only

OPTIONS = ASK | {"image_detail": "low", "temperature": 0.4, "seed": 3}


def assert_speculates_exactly(bundle, head, drafter):
    with edgespec.load(bundle, drafter="none", record=False) as plain:
        expected = [plain.generate(chat, **OPTIONS).logprobs for chat in (CHAT[:2], CHAT, "Hi")]
    options = {"draft_head": head, "drafter": drafter, "tree_size": 8, "prefix_cache_mb": 8}
    spy = mock.patch.object(DraftHead, "guess", autospec=True, side_effect=DraftHead.guess)
    with edgespec.load(bundle, record=False, **options) as model:
        results = [model.generate(chat, **OPTIONS) for chat in (CHAT[:2], CHAT, "Hi")]
        with spy as guess:
            results.append(model.generate(CHAT, **OPTIONS))
    assert guess.call_count >= results[-1].steps - 1 > 0
    assert [result.logprobs for result in results] == [*expected, expected[1]]
    assert results[-1].cached_tokens > results[-1].prompt_tokens / 2


@pytest.mark.parametrize(
    "method", ["eagle3", *map(exhaustive_only, ["eagle", "medusa", "dflash", "dspark", "kangaroo"])]
)
def test_any_head_gives_the_tokens_of_plain_decoding(seeing_bundle, method, tmp_path):
    head = heads.random_head(tmp_path, method, seeing_bundle)
    drafter = drafters_for("dflash" if method == "dspark" else method)[1]
    assert_speculates_exactly(seeing_bundle, head, drafter)


@pytest.mark.parametrize(
    "family", ["qwen3_5", "gemma4-e2b", *map(exhaustive_only, ["gemma4-12b", "gemma4-26b"])]
)
def test_so_does_a_familys_own(tiny, family, tmp_path):
    original, bundle = tiny(family, "int8")
    head = own_heads.random_head(tmp_path, original.model, bundle)
    assert_speculates_exactly(bundle, head, "mtp")
