"""Cactus: its formula, its bound, and whose words it can use."""

import math

import numpy as np
import pytest
import scipy.optimize
import scipy.special
import scipy.stats

import edgespec
from edgespec.drafters.racer import Racer
from edgespec.native import binding
from edgespec.sampling import Sampling
from tests.support.drafters import ScriptedDrafter

P = np.array([0.05, 0.35, 0.3, 0.2, 0.1])
OPTIONS = {"temperature": 0.9, "seed": 4, "max_tokens": 60}


def counts(drafted, delta, draws=20_000, **options):
    record = binding.SamplingRecord(**vars(Sampling(temperature=1, seed=7, **options)))
    logits, none = np.log(P).astype(np.float32), np.empty(0, np.int32)
    tokens = [binding.sample(logits, record, n, none, drafted, delta) for n in range(draws)]
    return np.bincount(tokens, minlength=len(P))


def accepts(p, position, delta=0.0):
    """Whether a drafted token of probability `p` wins: if `p`, once raised, exceeds the noise."""
    # Logits have 32 bits, but the temperature has 64.
    odds = math.log(p / (1 - p))
    record = binding.SamplingRecord(**vars(Sampling(temperature=1 / max(abs(odds), 1e-300))))
    logits = np.float32([math.copysign(1, odds), 0])
    return binding.sample(logits, record, position, np.empty(0, np.int32), [0], delta) == 0


def noise_at(position):
    return scipy.optimize.bisect(lambda p: accepts(p, position) - 0.5, 1e-9, 1 - 1e-9, xtol=1e-16)


@pytest.mark.parametrize(
    ("delta", "p", "h"),
    [(0.1, 0.05, 0.1475), (0.1, 0.35, 0.5633), (0.1, 0.8, 0.9538), (1, 0.35, 0.9923), (1, 0.5, 1)],
)
def test_the_closed_form_unless_it_overspends(delta, p, h):
    """Of the positions whose noise is within 1e-4 of `h`, some accept and some do not."""
    low, high = h - 1e-4, min(h + 1e-4, 1 - 1e-12)
    close = (n for n in range(500_000) if accepts(low, n) != accepts(high, n))
    outcomes = (accepts(p, position, delta) for position in close)
    first = next(outcomes)
    assert first if h == 1 else (not first) in outcomes


def test_the_divergence_never_exceeds_delta():
    """A token needs a probability of `h` to win, and `delta` falls just short of paying for it."""
    random = np.random.default_rng(0)
    for position in range(100):
        h = noise_at(position)
        shares = random.beta(0.2, 0.2, 50).clip(1e-9, 1 - 1e-4)
        needs = scipy.special.rel_entr(h, h * shares) + scipy.special.rel_entr(
            1 - h, 1 - h * shares
        )
        for share, needed in zip(shares, needs, strict=True):
            assert not accepts(h * share, position, max(0, needed - 1e-12))
            # No delta lowers a probability.
            assert accepts(1 - (1 - h) * share, position, 10 ** random.uniform(-6, 2))


@pytest.mark.parametrize(("drafted", "h"), [([1], 0.5633), ([0, 2], 0.5633), ([0], 0.1475)])
def test_the_measured_distribution_is_the_formulas(drafted, h):
    is_drafted, p = np.isin(range(len(P)), drafted), P[drafted].sum()
    expected = P * np.where(is_drafted, h / p, (1 - h) / (1 - p))
    measured = counts(drafted, 0.1)
    assert scipy.stats.chisquare(measured, expected * measured.sum()).pvalue > 0.001


def test_a_token_that_truncation_removed_is_never_accepted():
    assert counts([0], 100, 500, top_k=2).tolist() == counts([], 0, 500, top_k=2).tolist()


def test_delta_0_and_temperature_0_change_nothing(bundle):
    plain, model = edgespec.load(bundle, drafter="none"), edgespec.load(bundle, tree_size=8)
    for options, delta in [(OPTIONS, 0), (OPTIONS | {"temperature": 0}, 1)]:
        expected = plain.generate("Hi", **options).token_ids
        assert model.generate("Hi", cactus_delta=delta, **options).token_ids == expected


def test_a_large_delta_follows_the_draft(bundle):
    script = list(range(100, 160))
    model = edgespec.load(bundle, drafter=lambda: ScriptedDrafter(script), tree_size=64)
    assert model.generate("Hi", cactus_delta=1e9, **OPTIONS).token_ids[1:-1] == script[1:-1]


def test_no_request_sees_anothers_words(bundle):
    used, unused = (edgespec.load(bundle, tree_size=8) for _ in range(2))
    for delta in (0, 5):
        used.generate("Hi, my code is 4711", cactus_delta=delta, **OPTIONS)
    answers = [model.generate("Hi", cactus_delta=5, **OPTIONS) for model in (used, unused)]
    assert answers[0].token_ids == answers[1].token_ids
    assert answers[0].token_ids != unused.generate("Hi", **OPTIONS).token_ids


def test_refusals(bundle):
    with pytest.raises(edgespec.OptionError, match=r"cactus_delta \(--cactus-delta\) is -1"):
        edgespec.load(bundle).generate("Hi", cactus_delta=-1)
    with pytest.raises(edgespec.OptionError, match="new drafter for each request"):
        edgespec.load(bundle, drafter=Racer(403)).generate("Hi", cactus_delta=1, **OPTIONS)
