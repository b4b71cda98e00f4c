import numpy as np

from edgespec.decoding.generation import Generation
from edgespec.decoding.options import GenerationOptions
from edgespec.sampling import Sampling
from edgespec.text.detokenizer import Detokenizer

SAMPLE = "Two  spaces, a line\n\n 世界 🤖🤖 é � and the end ."


def pieces(text, ids, stop=()):
    options = GenerationOptions(Sampling(), stop=tuple(stop))
    answer, emitted = Generation([0], options, text.tokenizer, (), 4096, raw=False), []
    for token in ids:
        answer.add(token)
        emitted.append(answer.take_chunk().text)
        if answer.finish_reason:
            return emitted
    answer.finish("length")
    return [*emitted, answer.take_chunk().text]


def sample_ids(text):
    return text.original.encode(SAMPLE, add_special_tokens=False)


def test_streamed_text_equals_the_whole_decoded_at_once(text):
    random, sample = np.random.default_rng(0), sample_ids(text)
    # Real text with silent tokens and stray bytes in it, then pure noise.
    for noise in np.linspace(0, 1, 400):
        ids = [
            int(random.integers(3 if random.random() < 0.3 else text.source.size))
            if random.random() < noise
            else token
            for token in sample[random.integers(9) :]
        ]
        whole = text.original.decode(ids, skip_special_tokens=True)
        assert "".join(pieces(text, ids)) == whole


def test_a_long_run_of_incomplete_bytes_takes_linear_work(text, monkeypatch):
    decode, counts = text.tokenizer.decode, []
    stray = next(t for t in range(3, text.source.size) if decode([t]) == "\ufffd")
    ids = [*[stray] * 4000, *sample_ids(text)]
    monkeypatch.setattr(
        text.tokenizer, "decode", lambda ids: counts.append(len(ids)) or decode(ids)
    )
    emitted = pieces(text, ids)
    assert ("".join(emitted), emitted[-1]) == (decode(ids), "")
    assert sum(counts) < 20 * len(ids)


def test_text_is_not_held_back_without_need(text):
    emitted = pieces(text, text.original.encode("the train is late", add_special_tokens=False))
    assert emitted[-1] == ""
    assert sum(map(bool, emitted)) >= 4


def test_every_substring_works_as_a_stop_string(text):
    ids = sample_ids(text)
    for start in range(len(SAMPLE)):
        for length in (1, 2, 7):
            stop = SAMPLE[start : start + length]
            emitted = pieces(text, ids, [stop, "spaces, but"])
            assert "".join(emitted) == SAMPLE[: SAMPLE.index(stop)], repr(stop)


def test_an_unfinished_stop_string_is_released_at_the_end(text):
    emitted = pieces(text, sample_ids(text), ["end ..."])
    assert ("".join(emitted), emitted[-1]) == (SAMPLE, "end .")


def test_a_control_token_works_as_a_stop_string(text):
    ids = sample_ids(text)
    for spelling, token in text.control.items():
        assert "".join(pieces(text, [*ids, token, *ids], [spelling])) == SAMPLE


def test_a_continuation_keeps_its_first_space(text):
    prompt, whole = (text.original.encode(words) for words in ("Take the", "Take the train"))
    stream = Detokenizer(text.tokenizer, continuing=prompt)
    assert "".join(map(stream.add, whole[len(prompt) :])) == " train"
