"""Each vision family on the GPU backends, against transformers and against plain decoding."""

import pytest

import edgespec
from tests.images.conftest import tiny  # noqa: F401
from tests.images.test_families import ASK, CHAT, assert_like_transformers
from tests.support import own_heads, vision
from tests.support.drafters import RandomTreeDrafter
from tests.support.marks import exhaustive_only

pytestmark = [pytest.mark.kernels, pytest.mark.usefixtures("unchecked_builds")]

FAMILIES = ["idefics3", "qwen3_vl", "qwen3_5", "gemma3", "gemma4-e2b", "gemma4-26b", "gemma4-12b"]
MESSAGES = CHAT[1:2]


def cases(families, sample):
    every = [(backend, family) for backend in ("cuda", "tensorrt") for family in families]
    chosen = [case if case in sample else exhaustive_only(*case) for case in every]
    return pytest.mark.parametrize(("builder", "family"), chosen, indirect=["builder"])


def load(bundle, builder, drafter, **options):
    options |= {"context": 200, "tree_size": 8, "record": False}
    return edgespec.load(bundle, backend=builder.name, drafter=drafter, **options)


@cases(FAMILIES, [("cuda", "qwen3_vl"), ("cuda", "gemma3")])
def test_logits_are_those_of_transformers(builder, tiny, family):  # noqa: F811
    original, bundle = tiny(family)
    with load(bundle, builder, "none") as model:
        assert model.backend == builder.name
        assert_like_transformers(model, original, MESSAGES, "low", max_tokens=5)


@cases(["qwen3_5", "gemma4-26b"], [])
def test_random_trees_and_chunks_change_no_bit(builder, tiny, family):  # noqa: F811
    _, bundle = tiny(family, "int8")
    options = ASK | {"image_detail": "low", "max_tokens": 8}
    with load(bundle, builder, "none") as model:
        plain = model.generate(MESSAGES, **options)
    with load(bundle, builder, RandomTreeDrafter(plain.token_ids, vision.VOCAB_SIZE)) as model:
        generation = model.input_processor.make(MESSAGES, None, False, options)
        *_, last = model.steps(generation, None, "a", 32)
    assert last.result.logprobs == plain.logprobs
    assert last.result.steps < plain.steps


@cases(["qwen3_5", "gemma4-e2b"], [])
def test_nor_does_the_familys_own_head(builder, tiny, family, tmp_path):  # noqa: F811
    original, bundle = tiny(family, "int8")
    head = own_heads.random_head(tmp_path, original.model, bundle)
    options = ASK | {"image_detail": "low", "max_tokens": 5}
    with load(bundle, builder, "none") as model:
        plain = model.generate(MESSAGES, **options)
    with load(bundle, builder, "mtp", draft_head=head) as model:
        assert model.generate(MESSAGES, **options).logprobs == plain.logprobs
