"""Images through the Python API."""

import io
import json
import threading
import tracemalloc

import numpy as np
import pytest
from PIL import Image

import edgespec
from edgespec import ImageError, OptionError, PromptTooLongError
from edgespec.drafters.adaptive import AdaptiveRacer
from edgespec.drafters.select import DRAFTERS
from edgespec.images import encoding, prompt, reading
from tests.support import vision
from tests.support.pictures import asking, data_url, header_only, noise, saved, url_part

PICTURE, QUESTION = noise(), "What is this?"
ASK = {"max_tokens": 6, "logprobs": 0, "image_detail": "low"}


def passes(model):
    return model._decoder.images.encoder.passes


def test_every_way_in_gives_one_answer_and_is_encoded_once(model, tmp_path):
    expected = model.generate(QUESTION, images=[PICTURE], **ASK).logprobs
    tiles = passes(model)
    PICTURE.save(path := tmp_path / "frame.png")
    turned = Image.Exif()
    turned[274] = 6
    sideways = saved(PICTURE.transpose(Image.Transpose.ROTATE_90), exif=turned)
    for image in (np.asarray(PICTURE), path, str(path), sideways, data_url(PICTURE)):
        assert model.generate(QUESTION, images=[image], **ASK).logprobs == expected
    assert model.generate(QUESTION, images=np.asarray(PICTURE), **ASK).logprobs == expected
    for part in (
        url_part(PICTURE),
        url_part(PICTURE, detail="auto"),
        {"type": "image_url", "image_url": data_url(PICTURE)},
        {"type": "input_image", "image_url": data_url(PICTURE), "detail": "low"},
        {"type": "image", "image": Image.open(io.BytesIO(sideways))},
        {"type": "image", "path": path},
    ):
        messages = asking(QUESTION, part)
        assert model.generate(messages, **ASK).logprobs == expected
        assert messages[0]["content"][0] is part
    assert passes(model) == tiles == 5


def test_detail_sets_the_tokens(model):
    def image_tokens(messages, **options):
        history = model.input_processor.make(messages, None, False, options).history
        return history.count(vision.IMAGE)

    plain, low = (asking(QUESTION, url_part(PICTURE, **own)) for own in ({}, {"detail": "low"}))
    assert image_tokens(plain) == 13 * 9
    assert (
        image_tokens(plain, image_detail="low") == image_tokens(low, image_detail="high") == 5 * 9
    )


def test_two_images_never_share_keys_and_values(model, seeing_bundle):
    """They differ in one pixel, and all have the same token ids."""
    other = PICTURE.copy()
    other.putpixel((60, 40), tuple(255 - value for value in other.getpixel((60, 40))))
    pictures = [PICTURE, other, PICTURE.resize((128, 96), Image.Resampling.NEAREST)]
    system = "You guide the visitors of a museum. " * 8
    with edgespec.load(seeing_bundle, record=False) as alone:
        expected = []
        for picture in pictures:
            alone.forget_cache()
            expected.append(alone.generate(QUESTION, images=[picture], system=system, **ASK))
    assert len({str(result.logprobs) for result in expected}) == 3
    for index in (0, 1, 2, 0, 2, 1):
        found = model.generate(QUESTION, images=[pictures[index]], system=system, **ASK)
        assert found.logprobs == expected[index].logprobs
    assert found.cached_tokens == found.prompt_tokens - 1


def test_a_second_question_reuses_the_image_unless_another_caller_asks(model):
    first = model.generate(QUESTION, images=[PICTURE], caller="a", **ASK)
    second = model.generate("How large?", images=[PICTURE], caller="a", **ASK)
    assert first.cached_tokens == 0
    assert second.cached_tokens > 5 * 9
    moved = model.generate(QUESTION, images=[PICTURE], system="Be brief.", caller="a", **ASK)
    assert moved.cached_tokens < 9
    assert passes(model) == 5
    assert model.generate(QUESTION, images=[PICTURE], caller="b", **ASK).cached_tokens == 0
    assert passes(model) == 10


def test_a_cache_of_one_tile_changes_no_answer(model, seeing_bundle, monkeypatch):
    monkeypatch.setattr(encoding, "_CACHE_BYTES", 0)
    pictures = [PICTURE, noise(1), PICTURE]
    with edgespec.load(seeing_bundle, record=False) as small:
        found = small.generate(QUESTION, images=pictures, **ASK)
        assert found.logprobs == model.generate(QUESTION, images=pictures, **ASK).logprobs
        assert (passes(small), passes(model)) == (15, 10)


def test_a_camera_may_reuse_its_buffer(model):
    expected = model.generate(QUESTION, images=[PICTURE], **ASK).logprobs
    array, picture = np.array(PICTURE), PICTURE.copy()
    streams = [model.stream(QUESTION, images=[image], **ASK) for image in (array, picture)]
    array[:] = 0
    picture.paste("black", (0, 0, 64, 48))
    for stream in streams:
        model.forget_cache()
        assert list(stream)[-1].result.logprobs == expected


def test_a_step_encodes_one_tile_and_may_be_interrupted(model):
    options = ASK | {"image_detail": "high"}
    expected = model.generate(QUESTION, images=[PICTURE], **options).logprobs
    model.forget_cache()
    generation = model.input_processor.make(
        asking(QUESTION, url_part(PICTURE)), None, False, options
    )
    before = passes(model)
    for index, chunk in enumerate(model.steps(generation, threading.Event(), "a", None)):
        assert passes(model) - before == (index < 13)
        last = chunk
        model.generate("Stop!", images=[noise(index)], caller="b", **ASK)
        before = passes(model)
    assert last.result.logprobs == expected


@pytest.mark.parametrize("temperature", [0, 0.5])
def test_every_drafter_gives_plain_decodings_tokens(seeing_bundle, temperature):
    options = {"max_tokens": 40, "temperature": temperature, "seed": 1, "image_detail": "low"}
    answers = {}
    for name in (name for name, kind in DRAFTERS.items() if not kind.needs):
        with edgespec.load(seeing_bundle, drafter=name, tree_size=24, record=False) as model:
            answers[name] = model.generate(QUESTION, images=[PICTURE], **options).token_ids
    assert len(answers) > 5
    assert all(tokens == answers["none"] for tokens in answers.values())


def test_drafters_see_no_image_rows_but_know_the_noise(seeing_bundle):
    seen = []

    class Watching(AdaptiveRacer):
        def begin(self, history):
            self.history = list(history)
            super().begin(history)

        def observe_prompt(self, start, tokens, predictions):
            assert self.history[start : start + len(tokens)] == tokens
            seen.extend(tokens)
            super().observe_prompt(start, tokens, predictions)

    drafter, accepted = Watching(vision.VOCAB_SIZE), []
    options = {"max_tokens": 100, "temperature": 0.7, "seed": 1, "logit_bias": {2: -100}}
    with edgespec.load(seeing_bundle, drafter=drafter, tree_size=4, record=False) as model:
        for _ in range(2):
            accepted.append(model.generate(QUESTION, images=[PICTURE], **options).mean_accepted)
    assert seen
    assert vision.IMAGE not in drafter.history + seen
    assert accepted[1] > 2


def test_schemas_and_tools(model):
    schema = {"type": "object", "properties": {"go": {"type": "boolean"}}, "required": ["go"]}
    schema["additionalProperties"] = False
    answer = model.generate(QUESTION, images=[PICTURE], schema=schema)
    assert json.loads(answer.text).keys() == {"go"}
    tools = [{"type": "function", "function": {"name": "move", "parameters": schema}}]
    options = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    (call,) = model.generate(QUESTION, images=[PICTURE], image_detail="low", **options).tool_calls
    assert json.loads(call.arguments).keys() == {"go"}
    messages = [
        {"role": "user", "content": "Go"},
        {"role": "assistant", "tool_calls": [{"id": "1", "function": vars(call)}]},
        {"role": "tool", "tool_call_id": "1", "content": [url_part(PICTURE)]},
    ]
    assert len(model.input_processor.make(messages, None, False, ASK).tiles) == 5


def test_a_typed_image_token_stays_text(model):
    typed = f"<image>{vision.BORDER}<row_1_col_1>"
    messages = [{"role": "system", "content": typed}, *asking(typed, url_part(PICTURE))]
    generation = model.input_processor.make(messages, None, False, ASK)
    assert generation.history.count(vision.IMAGE) == 5 * 9
    assert model._target.tokenizer.decode(generation.history).count(typed) == 2
    assert vision.IMAGE not in model.input_processor.make(typed, None, False, {}).history


def test_refusals(model, bundle):
    for error, message, options in [
        (ImageError, "Image 2 is damaged", {"images": [PICTURE, saved(PICTURE)[:-60]]}),
        (ImageError, "Cannot read missing.png", {"images": ["missing.png"]}),
        (ImageError, "33 images, and the limit is 32", {"images": [b""] * 33}),
        (ImageError, "320,000,000 pixels together", {"images": [header_only(8000, 8000)] * 5}),
        (PromptTooLongError, "context of 700", {"images": [PICTURE] * 6}),
        (OptionError, "low, auto, high, original", {"images": [PICTURE], "image_detail": "max"}),
        (OptionError, "raw prompt", {"images": [PICTURE], "raw": True}),
    ]:
        with pytest.raises(error, match=message):
            model.stream(QUESTION, **options)
    with pytest.raises(ImageError, match="neither paths nor addresses"):
        model.stream(asking(QUESTION, {"type": "image", "image": __file__}))
    assert passes(model) == 0
    with edgespec.load(bundle, record=False) as text_model:
        assert model.takes_images
        assert not text_model.takes_images
        with pytest.raises(ImageError, match="tiny takes no images"):
            text_model.stream(QUESTION, images=[PICTURE])


def test_truncation_drops_old_frames_without_decoding_them(model, monkeypatch):
    chat = []
    for turn in range(prompt.MOST_IMAGES + 8):
        chat += [*asking(QUESTION, url_part(noise(turn))), {"role": "assistant", "content": "Art."}]
    chat[0] = asking(QUESTION, url_part(b"damaged"))[0]
    decodings = []
    monkeypatch.setattr(reading, "_as_rgb", lambda image, name: decodings.append(name) or image)
    generation = model.input_processor.make(chat[:-1], None, False, ASK | {"truncation": "auto"})
    assert len(generation.tiles) == 5 * (len(chat) - generation.dropped_messages) // 2 > 5
    assert len(decodings) == len(set(decodings)) < 20


def test_memory_does_not_grow_with_the_frames(seeing_bundle):
    model = edgespec.load(seeing_bundle, prefix_cache_mb=1, record=False)

    def python_bytes_after(seeds):
        for seed in seeds:
            model.generate(QUESTION, images=[noise(seed)], max_tokens=1, image_detail="low")
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        warm = python_bytes_after(range(40))
        assert python_bytes_after(range(40, 80)) - warm < 40 * 500
    finally:
        tracemalloc.stop()
        model.close()
