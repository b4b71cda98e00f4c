"""Penalties, biases and log-probabilities, against transformers."""

import collections

import pytest
import torch
import transformers

import edgespec

OPTIONS = {"presence_penalty": 0.4, "frequency_penalty": -0.9, "logit_bias": {7: 1.5, 90: -100}}


def test_they_follow_openais_formula(bundles, checkpoint):
    model = edgespec.load(bundles["fp32"], tree_size=8)
    result = model.generate("The museum", raw=True, max_tokens=40, logprobs=3, **OPTIONS)
    assert result.token_ids != model.generate("The museum", raw=True, max_tokens=40).token_ids
    prompt = model._target.tokenizer.encode("The museum")
    original = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    with torch.no_grad():
        rows = original(torch.tensor([prompt + result.token_ids])).logits[0, len(prompt) - 1 : -1]
    for index, (logits, own) in enumerate(zip(rows, result.logprobs, strict=True)):
        logprobs = logits.log_softmax(0)
        assert own.logprob == pytest.approx(float(logprobs[own.token_id]), abs=1e-3)
        assert [token for token, _ in own.top] == logprobs.topk(3).indices.tolist()
        for token, count in collections.Counter(result.token_ids[:index]).items():
            logits[token] -= 0.4 - 0.9 * count
        for token, bias in OPTIONS["logit_bias"].items():
            logits[token] += bias
        assert own.token_id == result.token_ids[index] == int(logits.argmax())


@pytest.mark.parametrize(
    "options",
    [
        {"logit_bias": {10**6: 1}},
        {"logit_bias": {1: 101}},
        {"logprobs": 21},
        {"presence_penalty": 3},
    ],
)
def test_out_of_range(bundle, options):
    with pytest.raises(edgespec.OptionError, match=next(iter(options))):
        edgespec.load(bundle).stream("Hi", **options)


def test_a_key_as_json_has_it_is_named(bundle):
    with pytest.raises(edgespec.OptionError, match="the key '7'; give token ids as ints"):
        edgespec.load(bundle).stream("Hi", logit_bias={"7": 1})
