"""Each vision family against transformers, on tiny random checkpoints."""

import threading

import pytest

import edgespec
from edgespec.bundle.vision import BUDGETS
from tests.support import vision
from tests.support.heads import random_head
from tests.support.marks import exhaustive_only
from tests.support.pictures import noise

FAMILIES = ["idefics3", "qwen3_vl", "qwen3_5", "gemma3", "gemma4-e2b", "gemma4-26b"]
FAMILIES += map(exhaustive_only, sorted(vision.FAMILIES.keys() - set(FAMILIES)))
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
# transformers takes an image token in an answer for a part of an image.
ASK["logit_bias"] = dict.fromkeys([vision.IMAGE, vision.VIDEO], -100)


def assert_like_transformers(model, original, messages, detail, **changes):
    options = ASK | {"image_detail": detail} | changes
    result = model.generate(messages, **options)
    ids, expected = original.logprobs(messages, result.token_ids, BUDGETS[detail])
    assert model.input_processor.make(messages, None, False, options).history == ids
    assert len(result.token_ids) > 4
    assert vision.largest_error(result, expected) < 1e-3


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


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3", exhaustive_only("gemma4-e2b")])
def test_interruptions_at_every_step_change_no_bit(tiny, family):
    """The other caller's picture has another shape, so its text has another shift."""
    _, bundle = tiny(family, "int8")
    options = ASK | {"image_detail": "low", "max_tokens": 8}
    with edgespec.load(bundle, tree_size=3, record=False) as model:
        expected = model.generate(CHAT, **options).logprobs
        model.forget_cache()
        generation = model.input_processor.make(CHAT, None, False, options)
        for chunk in model.steps(generation, threading.Event(), "a", 50):
            last = chunk
            model.generate("Stop!", images=[noise(3)], image_detail="low", max_tokens=3, caller="b")
    assert last.result.logprobs == expected


@pytest.mark.parametrize("family", ["gemma3", exhaustive_only("gemma4-26b")])
def test_a_cache_that_ends_within_an_image_whose_rows_see_each_other(tiny, family):
    _, bundle = tiny(family, "int8")
    options = ASK | {"image_detail": "low"}
    with edgespec.load(bundle, drafter="none", record=False) as model:
        expected = model.generate(CHAT, **options).logprobs
        within = model.input_processor.make(CHAT, None, False, options).tiles[1].start + 9
        del model._decoder.cached[within:]
        again = model.generate(CHAT, **options)
    assert (again.cached_tokens, again.logprobs) == (within, expected)


@pytest.mark.parametrize("family", ["qwen3_5", exhaustive_only("gemma4-e2b")])
def test_a_second_question_reuses_the_image(tiny, family):
    options = ASK | {"images": [WIDE], "image_detail": "low"}
    with edgespec.load(tiny(family, "int8")[1], drafter="none", record=False) as model:
        expected = model.generate("How large?", **options)
        model.forget_cache()
        model.generate("What is this?", **options)
        second = model.generate("How large?", **options)
    assert second.logprobs == expected.logprobs
    assert second.cached_tokens > 60


@pytest.mark.parametrize(
    ("family", "method"),
    [
        ("qwen3_5", "eagle3"),
        exhaustive_only("qwen3_vl", "kangaroo"),
        exhaustive_only("gemma4-e2b", "eagle3"),
        exhaustive_only("gemma3", "dflash"),
    ],
)
def test_a_draft_head_changes_no_bit(tiny, family, method, tmp_path):
    """Its taps share the buffer of hidden states with the images' rows."""
    _, bundle = tiny(family, "int8")
    options = ASK | {"image_detail": "low"}
    with edgespec.load(bundle, drafter="none", record=False) as plain:
        expected = plain.generate(CHAT, **options).logprobs
    head = random_head(tmp_path / "head", method, bundle)
    with edgespec.load(bundle, draft_head=head, tree_size=8, record=False) as model:
        for _ in range(2):
            result = model.generate(CHAT, **options)
            assert (result.drafter, result.logprobs) == ("racer-merged", expected)
    assert result.cached_tokens > result.prompt_tokens / 2
    assert result.mean_accepted > 1
