"""Where answers end, what the cache keeps, and how requests share a model."""

import concurrent.futures
import shutil
import threading

import pytest
import torch

import edgespec
from edgespec.backends.cpu.backend import CpuBackend
from edgespec.device.records import read_records, records_path
from edgespec_export import export_bundle
from tests.support import checkpoints
from tests.support.drafters import ScriptedDrafter

PROMPT = "Tell me about the museum."


@pytest.fixture(scope="module")
def plain(bundle):
    """An answer that has no end-of-text token."""
    result = edgespec.load(bundle, drafter="none").generate(PROMPT, max_tokens=40)
    assert (result.finish_reason, result.steps, result.mean_accepted) == ("length", 39, 1)
    return result


def clairvoyant(bundle, script):
    return edgespec.load(bundle, drafter=ScriptedDrafter(script), tree_size=32)


def test_an_end_of_text_token_in_the_middle_of_a_draft(bundle, plain, tmp_path):
    tokens = plain.token_ids
    end = next(i for i in range(5, 25) if tokens[i] not in tokens[:i])
    copy = shutil.copytree(bundle, tmp_path / "copy")
    checkpoints.edit_manifest(copy, end_ids=[tokens[end]])
    model = clairvoyant(copy, tokens)
    chunks = list(model.stream(PROMPT))
    result = chunks[-1].result
    assert [token for chunk in chunks for token in chunk.token_ids] == tokens[:end]
    assert (result.token_ids, result.new_tokens, result.finish_reason) == (
        tokens[:end],
        end,
        "stop",
    )
    assert (result.steps, result.mean_accepted) == (1, end)
    assert model._decoder.cached[result.prompt_tokens :] == tokens[:end]
    with pytest.raises(ValueError, match="greater length"):
        model._decoder.backend.rewind(result.prompt_tokens + end + 1)


def test_a_drafted_end_of_text_token_that_the_target_rejects(bundle, plain):
    result = clairvoyant(bundle, [2] * 99).generate(PROMPT, max_tokens=40)
    assert (result.token_ids, result.finish_reason) == (plain.token_ids, "length")


@pytest.mark.parametrize("limit", [1, 2, 7, 33])
def test_a_draft_never_overshoots_max_tokens(bundle, plain, limit):
    result = clairvoyant(bundle, plain.token_ids).generate(PROMPT, max_tokens=limit)
    assert (result.token_ids, result.finish_reason) == (plain.token_ids[:limit], "length")


def test_a_stop_string_in_the_middle_of_a_draft(bundle, plain):
    text = plain.text
    stop = next(text[i : i + 3] for i in range(15, 60) if text[i : i + 3].isascii())
    expected = edgespec.load(bundle, drafter="none").generate(PROMPT, stop=["never", stop])
    chunks = list(clairvoyant(bundle, plain.token_ids).stream(PROMPT, stop=stop))
    assert "".join(chunk.text for chunk in chunks) == expected.text == text[: text.index(stop)]
    assert chunks[-1].result.token_ids == expected.token_ids
    assert expected.finish_reason == "stop"


def test_padding_ids_are_never_emitted(tmp_path):
    model = checkpoints.random_model(vocab_size=512)
    with torch.no_grad():
        model.lm_head.weight[checkpoints.VOCAB_SIZE :] *= 50
    assert model(torch.tensor([[5]])).logits.argmax() >= checkpoints.VOCAB_SIZE
    export_bundle(str(checkpoints.save(tmp_path / "padded", model)), tmp_path / "bundle")
    loaded = edgespec.load(tmp_path / "bundle")
    for temperature in (0, 2):
        result = loaded.generate(PROMPT, max_tokens=60, temperature=temperature, seed=1)
        assert max(result.token_ids) < checkpoints.VOCAB_SIZE


def test_the_same_prompt_twice_gives_the_same_answer(bundle, plain):
    model = edgespec.load(bundle)
    first, second = (model.generate(PROMPT, max_tokens=40) for _ in range(2))
    assert first.token_ids == second.token_ids == plain.token_ids
    assert (first.cached_tokens, second.cached_tokens) == (0, second.prompt_tokens - 1)


def turns(*texts):
    return [{"role": ["user", "assistant"][i % 2], "content": t} for i, t in enumerate(texts)]


def test_a_chat_reuses_the_cache_also_when_its_history_shrinks(bundle):
    model = edgespec.load(bundle, tree_size=16)
    long = "A long question about the glass roof. " * 8
    history, earlier = [], []
    for messages in (
        turns(long),
        turns(long, "An answer.", "And then?"),
        turns(long, "An edited answer.", "And then?"),
        turns("Hi"),
        turns(long[:100]),
    ):
        result = model.generate(messages, max_tokens=20)
        alone = edgespec.load(bundle, drafter="none").generate(messages, max_tokens=20)
        assert result.token_ids == alone.token_ids
        history = model._target.encoder.encode(messages)
        common = next(
            (i for i, pair in enumerate(zip(history, earlier, strict=False)) if len(set(pair)) > 1),
            0,
        )
        assert result.cached_tokens == common
        assert common > 0 or not earlier
        earlier = history + result.token_ids


def test_a_template_that_rewrites_earlier_turns(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint, tmp_path / "rewriting")
    template = checkpoints.CHATML.replace("m.content", "m.content if loop.last else m.content[:9]")
    (folder / "chat_template.jinja").write_text(template)
    export_bundle(str(folder), tmp_path / "bundle")
    model, messages = edgespec.load(tmp_path / "bundle"), turns(PROMPT, "Yes.", "Go on.")
    first = model.generate(messages[:1], max_tokens=9)
    second = model.generate(messages, max_tokens=9)
    assert 0 < second.cached_tokens < first.prompt_tokens - 8
    assert second.text == edgespec.load(tmp_path / "bundle").generate(messages, max_tokens=9).text


@pytest.mark.usefixtures("fresh_home")
def test_cancelling_and_leaving_a_stream(bundle, plain):
    model, cancel = edgespec.load(bundle, drafter="none"), threading.Event()
    for index, chunk in enumerate(model.stream(PROMPT, cancel=cancel)):  # noqa: B007
        if index == 2:
            cancel.set()
    assert (chunk.result.finish_reason, chunk.result.token_ids) == (
        "cancelled",
        plain.token_ids[:3],
    )
    stream = model.stream(PROMPT)
    next(stream)
    stream.close()
    assert model.generate(PROMPT, max_tokens=40).token_ids == plain.token_ids
    records, _ = read_records(records_path())
    assert [r.finish_reason for r in records] == ["cancelled", "cancelled", "length"]


def test_cancelling_between_prefill_chunks(bundle, monkeypatch):
    model, cancel, prefill = edgespec.load(bundle), threading.Event(), CpuBackend.prefill
    monkeypatch.setattr(CpuBackend, "prefill", lambda *a: (cancel.set(), prefill(*a))[1])
    result = model.generate(PROMPT * 25, cancel=cancel)
    assert (result.finish_reason, result.token_ids, result.ttft_s) == ("cancelled", [], None)
    assert len(model._decoder.cached) == CpuBackend.prefill_rows < result.prompt_tokens


def test_an_interrupt_inside_a_step_spoils_no_later_answer(bundle, plain, monkeypatch):
    model, keep = edgespec.load(bundle), CpuBackend.keep

    def interrupted(*arguments):
        keep(*arguments)
        raise KeyboardInterrupt

    stream = model.stream(PROMPT)
    next(stream)
    with monkeypatch.context() as patch:
        patch.setattr(CpuBackend, "keep", interrupted)
        with pytest.raises(KeyboardInterrupt):
            next(stream)
    assert model.generate(PROMPT, max_tokens=40).token_ids == plain.token_ids


def test_streams_and_threads_that_share_a_model_get_their_own_answers(bundle):
    model, prompts = edgespec.load(bundle), [PROMPT, "Something else.", "A third."]
    options = {"max_tokens": 25, "temperature": 1, "seed": 3}
    alone = [model.generate(prompt, **options).text for prompt in prompts]

    streams, texts = [model.stream(prompt, **options) for prompt in prompts], ["", "", ""]
    for _ in range(25):
        for index, stream in enumerate(streams):
            texts[index] += next(stream, edgespec.Chunk("", [])).text
    assert texts == alone
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert [r.text for r in pool.map(lambda p: model.generate(p, **options), prompts)] == alone


def test_a_prompt_longer_than_the_context_is_refused_with_both_numbers(bundle, plain):
    count = plain.prompt_tokens
    for context in (count - 5, count):
        with pytest.raises(edgespec.PromptError, match=f"has {count} tokens.*context of {context}"):
            edgespec.load(bundle, context=context).stream(PROMPT)
    assert (
        edgespec.load(bundle, context=count + 1).generate(PROMPT).token_ids == plain.token_ids[:1]
    )


def test_a_logit_that_is_not_finite_is_an_error_and_never_a_token(tmp_path):
    model = checkpoints.random_model()
    with torch.no_grad():
        model.model.embed_tokens.weight[1] = 1e30  # <|im_start|>, which export's text lacks
    export_bundle(str(checkpoints.save(tmp_path / "huge", model)), tmp_path / "bundle", "fp32")
    expected = edgespec.load(tmp_path / "bundle").generate("Hi", raw=True, max_tokens=9).token_ids
    drafting_it = clairvoyant(tmp_path / "bundle", [1] * 9)
    assert drafting_it.generate("Hi", raw=True, max_tokens=9).token_ids == expected
    for temperature in (0, 1):
        with pytest.raises(edgespec.BackendError, match="NaN or infinite"):
            drafting_it.generate("Hi", temperature=temperature)


@pytest.mark.parametrize(
    "option",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"temperature": "hot"},
        {"temperature": 2**1024},
        {"cancel": True},
        {"top_p": 0},
        {"top_p": 1.5},
        {"top_k": -1},
        {"top_k": 2.5},
        {"min_p": 2},
        {"repetition_penalty": 0},
        {"seed": -1},
        {"seed": 2**64},
        {"max_tokens": 0},
        {"max_tokens": True},
        {"stop": [""]},
        {"stop": 5},
        {"max_new_tokens": 5},
    ],
    ids=lambda option: str(option)[:30],
)
def test_options_out_of_range_are_named(bundle, option):
    with pytest.raises(edgespec.OptionError, match=next(iter(option))):
        edgespec.load(bundle).stream(PROMPT, **option)
