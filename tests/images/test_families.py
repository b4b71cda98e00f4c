"""Each vision family against transformers, on tiny random checkpoints."""

import pytest

import edgespec
from edgespec.bundle.vision import BUDGETS
from tests.support import vision
from tests.support.marks import exhaustive_only
from tests.support.pictures import noise

FAMILIES = ["idefics3", exhaustive_only("smolvlm")]
WIDE, TALL = noise(1, (90, 50)), noise(2, (30, 70))
CHAT = [
    {"role": "system", "content": "You are a robot."},
    {
        "role": "user",
        "content": [{"type": "image", "image": WIDE}, {"type": "text", "text": "Who"}],
    },
    {"role": "assistant", "content": "A museum."},
    {
        "role": "user",
        "content": [
            {"type": "text", "text": "And here "},
            {"type": "image", "image": TALL},
            {"type": "image", "image": WIDE},
            {"type": "text", "text": "\nwhat has changed?"},
        ],
    },
]
ASK = {"max_tokens": 24, "logprobs": 8, "temperature": 0}


def assert_like_transformers(model, original, messages, detail, tolerance=1e-3):
    options = ASK | {"image_detail": detail}
    result = model.generate(messages, **options)
    ids, expected = original.logprobs(messages, result.token_ids, BUDGETS[detail])
    assert model.input_processor.make(messages, None, False, options).history == ids
    assert len(result.token_ids) > 4
    assert vision.largest_error(result, expected) < tolerance


@pytest.mark.parametrize("backend", ["cpu", "onnxruntime"])
@pytest.mark.parametrize("family", FAMILIES)
def test_prompts_and_logits_are_those_of_transformers(tiny, family, backend):
    original, bundle = tiny(family)
    with edgespec.load(bundle, backend=backend, drafter="pld", tree_size=5, record=False) as model:
        assert_like_transformers(model, original, CHAT, "low")
        assert_like_transformers(model, original, CHAT[1:2], "auto")
        assert_like_transformers(model, original, [CHAT[0] | {"role": "user"}], "low")


@pytest.mark.parametrize("family", FAMILIES)
def test_speculation_chunks_and_caches_change_no_bit(tiny, family):
    _, bundle = tiny(family, "int8")
    options = ASK | {"image_detail": "low", "temperature": 0.4, "seed": 3}
    with edgespec.load(bundle, drafter="none", record=False) as plain:
        expected = plain.generate(CHAT, **options).logprobs
    with edgespec.load(bundle, tree_size=12, prefix_cache_mb=8, record=False) as model:
        for rows in (None, 7, 32):
            model.forget_cache()
            generation = model.input_processor.make(CHAT, None, False, options)
            *_, last = model.steps(generation, None, "a", rows)
            assert last.result.logprobs == expected
        assert last.result.mean_accepted > 1
        model.generate(CHAT[:2], **options, caller="a")
        model.generate("Something else", max_tokens=2, caller="b")
        again = model.generate(CHAT, **options, caller="a")
        assert again.cached_tokens > again.prompt_tokens / 2
        assert again.logprobs == expected
