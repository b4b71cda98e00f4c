"""Draft heads share the buffer of hidden states with an image's rows."""

import pytest

import edgespec
from edgespec.drafters.select import drafters_for
from tests.images.test_families import ASK, CHAT
from tests.support import heads
from tests.support.marks import exhaustive_only

OPTIONS = ASK | {"image_detail": "low", "temperature": 0.4, "seed": 3}


def assert_speculates_exactly(bundle, head, drafter):
    with edgespec.load(bundle, drafter="none", record=False) as plain:
        expected = [plain.generate(chat, **OPTIONS).logprobs for chat in (CHAT[:2], CHAT, "Hi")]
    options = {"draft_head": head, "drafter": drafter, "tree_size": 8, "prefix_cache_mb": 8}
    with edgespec.load(bundle, record=False, **options) as model:
        results = [model.generate(chat, **OPTIONS) for chat in (CHAT[:2], CHAT, "Hi", CHAT)]
    assert [result.logprobs for result in results] == [*expected, expected[1]]
    assert results[-1].cached_tokens > results[-1].prompt_tokens / 2
    return results[1]


@pytest.mark.parametrize(
    "method", ["eagle3", *map(exhaustive_only, ["eagle", "medusa", "dflash", "dspark", "kangaroo"])]
)
def test_any_head_gives_the_tokens_of_plain_decoding(seeing_bundle, method, tmp_path):
    head = heads.random_head(tmp_path, method, seeing_bundle)
    drafter = drafters_for("dflash" if method == "dspark" else method)[1]
    assert_speculates_exactly(seeing_bundle, head, drafter)
