"""The sampler against transformers' logits processors, by seeded chi-squared tests."""

import numpy as np
import pytest
import scipy.stats
import torch
import transformers

import edgespec
from edgespec.native import binding
from edgespec.sampling import Sampling

LOGITS = np.random.default_rng(0).normal(0, 1.5, 60).astype(np.float32)
HISTORY = np.int32([*np.argsort(LOGITS)[-3:], *np.argsort(LOGITS)[:2], 17])
DRAWS = 20_000


def expected_probabilities(logits, sampling, history):
    processors = [
        transformers.RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty)),
        transformers.TemperatureLogitsWarper(float(sampling.temperature)),
        transformers.TopKLogitsWarper(sampling.top_k or len(logits)),
        transformers.TopPLogitsWarper(sampling.top_p),
        transformers.MinPLogitsWarper(sampling.min_p),
    ]
    ids, scores = torch.tensor(history).long()[None], torch.tensor(logits).double()[None]
    return transformers.LogitsProcessorList(processors)(ids, scores).softmax(-1)[0].numpy()


def draw(sampling, position, logits=LOGITS, **changes):
    record = binding.SamplingRecord(**(vars(sampling) | changes))
    return binding.sample(logits, record, position, np.unique(HISTORY))


def assert_follows(tokens, probabilities):
    counts = np.bincount(tokens, minlength=len(probabilities))
    assert counts[probabilities == 0].sum() == 0
    expected = probabilities * len(tokens)
    # Rare tokens are pooled with the last common one, as the test needs.
    bins = np.minimum(np.argsort(np.argsort(-expected)), (expected >= 5).sum() - 1)
    assert scipy.stats.chisquare(*(np.bincount(bins, w) for w in (counts, expected))).pvalue > 1e-3


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1},
        {"temperature": 0.4},
        {"temperature": 3},
        {"temperature": 1, "top_k": 5},
        {"temperature": 1, "top_p": 0.7},
        {"temperature": 1, "min_p": 0.1},
        {"temperature": 1, "repetition_penalty": 1.8},
        {"temperature": 1.5, "top_k": 20, "top_p": 0.9, "min_p": 0.2, "repetition_penalty": 1.3},
    ],
    ids=str,
)
def test_the_distribution_over_seeds_and_over_positions(options):
    sampling = Sampling(**options)
    probabilities = expected_probabilities(LOGITS, sampling, HISTORY)
    assert_follows([draw(sampling, 7, seed=seed) for seed in range(DRAWS)], probabilities)
    assert_follows([draw(sampling, position) for position in range(DRAWS)], probabilities)


def test_neighbouring_positions_and_seeds_are_independent():
    sampling, even = Sampling(temperature=1), np.full(60, -99, np.float32)
    even[:6] = 0
    for next_position, next_seed in [(1, 0), (0, 1), (1, -1)]:
        pairs = [
            6 * draw(sampling, 5, even, seed=s)
            + draw(sampling, 5 + next_position, even, seed=s + next_seed)
            for s in range(1, 15_000, 3)
        ]
        assert_follows(pairs, np.full(36, 1 / 36))


@pytest.mark.parametrize(
    "options", [{"top_k": 1}, {"top_p": 1e-30}, {"min_p": 1}, {"temperature": 1e-300}], ids=str
)
def test_the_narrowest_settings_are_greedy(options):
    sampling = Sampling(**({"temperature": 2} | options))
    assert {draw(sampling, position) for position in range(200)} == {LOGITS.argmax()}


def test_a_model_samples_its_second_token_correctly_under_speculation(bundles, checkpoint):
    original = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    prompt = transformers.AutoTokenizer.from_pretrained(checkpoint).encode("The train")
    sampling = Sampling(temperature=1.2, top_k=4)

    def following(ids):
        logits = original(torch.tensor([ids])).logits[0, -1].detach().numpy()
        return expected_probabilities(logits, sampling, ids)

    first = following(prompt)
    second = sum(first[token] * following([*prompt, token]) for token in np.flatnonzero(first))
    model = edgespec.load(bundles["fp32"], tree_size=8, threads=1, record=False)
    options = {"raw": True, "max_tokens": 3, "temperature": 1.2, "top_k": 4}
    results = [model.generate("The train", seed=seed, **options) for seed in range(2000)]
    assert np.mean([result.mean_accepted for result in results]) > 1.2
    assert_follows([result.token_ids[1] for result in results], second)


def test_without_a_seed_one_is_drawn_and_reported(bundle):
    model = edgespec.load(bundle)
    a, b = (model.generate("Hi", temperature=2, max_tokens=20) for _ in range(2))
    assert a.seed != b.seed
    assert model.generate("Hi", temperature=2, max_tokens=20, seed=a.seed).token_ids == a.token_ids
