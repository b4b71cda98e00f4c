"""A step chooses its tokens on the device, and they are those of the host's sampler."""

import collections
import dataclasses
import json

import jsonschema
import numpy as np
import pytest

import edgespec
from edgespec.backends.cuda.backend import GpuBackend
from edgespec.backends.cuda.chooser import Chooser
from edgespec.native import binding
from edgespec.sampling import Rule, Sampling
from edgespec.tree import Tree
from tests.support import schemas
from tests.support.graphs import RandomModel, all_logits

pytestmark = pytest.mark.kernels

VOCAB_SIZE = 2500
SAMPLINGS = [
    {"temperature": 0},
    {"temperature": 0, "repetition_penalty": 3.0},
    {"temperature": 1.0},
    {"temperature": 1e-300},
    {"temperature": 1e300},
    {"temperature": 2.0, "top_k": 1},
    {"temperature": 2.0, "top_k": 5, "repetition_penalty": 1.3},
    {"temperature": 9.0, "top_k": 1500},
    {"temperature": 0.7, "top_p": 0.5},
    {"temperature": 1.0, "top_p": 1e-9},
    {"temperature": 1.0, "top_p": 1 - 1e-12},
    {"temperature": 2.0, "min_p": 0.4},
    {"temperature": 1.5, "top_k": 40, "top_p": 0.6, "min_p": 0.05, "repetition_penalty": 0.8},
]


def on_the_host(logits, rule, path_tokens, allowed=None):
    """The token after those of the path below the root."""
    changed = logits.copy()
    for token, bias in rule.logit_bias.items():
        changed[token] += bias
    for token, uses in (collections.Counter(rule.uses) + collections.Counter(path_tokens)).items():
        changed[token] -= rule.presence_penalty + rule.frequency_penalty * uses
    if allowed is not None:
        changed[~allowed] = -np.inf
    penalised = np.unique(np.int32([*rule.penalised, *path_tokens]))
    record = binding.SamplingRecord(**vars(rule.sampling))
    return binding.sample(changed, record, rule.position + len(path_tokens), penalised)


def assert_follows_the_host(backend, rule, allowed_at=lambda depth: None, depth=4):
    """Grows a tree in which each of the host's choices has a row, behind a wrong sibling."""
    tree, path, expected = Tree.chain([3]), [0], []
    for level in range(depth):
        logits = all_logits(backend, tree)[path[-1]]
        expected.append(on_the_host(logits, rule, expected, allowed_at(level)))
        if level + 1 < depth:
            siblings = [(expected[-1] + 1) % VOCAB_SIZE, expected[-1]]
            tree = Tree(tree.tokens + siblings, [*tree.parents, path[-1], path[-1]])
            path.append(len(tree) - 1)
    backend.verify(tree, rule)
    chosen = {
        row: backend.chosen(row) for row in range(len(tree)) if backend.chosen(row) is not None
    }
    assert chosen == dict(zip(path, expected, strict=True))
    return expected


@pytest.fixture
def backend(cuda, tmp_path):
    return cuda(RandomModel(tmp_path, 8, vocab_size=VOCAB_SIZE).finish())


@pytest.mark.parametrize("options", SAMPLINGS, ids=str)
def test_the_gpu_samples_the_tokens_that_the_cpu_does(backend, options):
    best = backend.verify(Tree.chain([3])).ids[0]
    lowest = backend.logits(0).argmin()
    penalised = np.int32([*best[:3], lowest] if "repetition_penalty" in options else [])
    for seed in (0, 1, 2, 3, 2**64 - 1):
        rule = Rule(Sampling(**options, seed=seed), 77, penalised)
        assert_follows_the_host(backend, rule, depth=3 if seed == 0 else 1)


def test_penalties_count_the_path_as_it_grows(backend):
    rule = Rule(Sampling(), logit_bias={7: 30, 2400: 29.5}, frequency_penalty=2.0, uses={7: 1})
    assert set(assert_follows_the_host(backend, rule, depth=6)) == {7, 2400}


@pytest.mark.parametrize("seed", range(len(SAMPLINGS)))
def test_random_rules_under_random_masks(backend, seed):
    random = np.random.default_rng(seed)
    favoured = random.choice(VOCAB_SIZE, 6, replace=False).tolist()
    # From a few tokens, which leaves whole spans empty, to nearly all.
    allowed = random.random((4, VOCAB_SIZE)) < random.choice([0.002, 0.1, 0.9], (4, 1))
    allowed[:, favoured[:3]] = True

    def masks(tree):
        depths = [len(tree.path_to(row)) - 1 for row in range(len(tree))]
        return [np.packbits(allowed[depth], bitorder="little") for depth in depths]

    rule = Rule(
        Sampling(**SAMPLINGS[seed], seed=seed),
        position=int(random.integers(10**6)),
        penalised=np.int32(favoured[::2]),
        logit_bias={token: random.uniform(-2, 6) for token in favoured},
        presence_penalty=random.uniform(-2, 2),
        frequency_penalty=random.uniform(-2, 2),
        uses={favoured[0]: 2, favoured[4]: 1},
        masks=masks,
    )
    assert_follows_the_host(backend, rule, allowed.__getitem__)


def test_a_path_ends_before_a_row_without_a_mask(backend):
    only_5 = np.packbits(np.arange(VOCAB_SIZE) == 5, bitorder="little")
    backend.verify(
        Tree.chain([1, 5, 5, 5]), Rule(Sampling(), masks=lambda _: [only_5, only_5, None, None])
    )
    assert [backend.chosen(row) for row in range(4)] == [5, 5, None, None]


@pytest.mark.parametrize("rows", [1, 20, 100])
def test_a_prompt_chooses_after_its_last_row_alone(backend, rows):
    rule = Rule(Sampling(0.8, seed=5, repetition_penalty=1.5), 100, np.int32([1, 2]))
    backend.prefill(list(range(rows)), 0, rule)
    expected = on_the_host(backend.logits(rows - 1), rule, [])
    assert [backend.chosen(row) for row in range(rows)] == [*[None] * (rows - 1), expected]
    backend.prefill(list(range(rows)), 0)
    assert backend.chosen(rows - 1) is None


ANSWERS = [
    {"temperature": 0},
    {"temperature": 0.4, "top_k": 6, "top_p": 0.9, "repetition_penalty": 1.1},
    {"temperature": 0.3, "presence_penalty": 0.2, "frequency_penalty": -0.5, "logit_bias": {40: 2}},
    {"temperature": 0, "logprobs": 2},
    {"temperature": 0, "schema": schemas.COMMAND, "max_tokens": 100},
    {"temperature": 1, "schema": schemas.OTHERS[3]},
    {"temperature": 1, "tools": [schemas.MOVE], "tool_choice": "required"},
]


@pytest.mark.usefixtures("cuda")
def test_answers_are_those_of_plain_decoding_with_the_hosts_sampler(bundle, monkeypatch):
    def answers(**options):
        with edgespec.load(bundle, backend="cuda", context=700, **options) as model:
            return [model.generate("a b a b", seed=1, **{"max_tokens": 20} | o) for o in ANSWERS]

    speculative = answers(tree_size=8)
    verify, prefill = GpuBackend.verify, GpuBackend.prefill
    monkeypatch.setattr(GpuBackend, "verify", lambda self, tree, *_: verify(self, tree))
    monkeypatch.setattr(GpuBackend, "prefill", lambda *given: prefill(*given[:3]))
    for ours, plain in zip(speculative, answers(drafter="none"), strict=True):
        assert (ours.token_ids, ours.logprobs) == (plain.token_ids, plain.logprobs)
    jsonschema.validate(json.loads(speculative[4].text), schemas.COMMAND)
    assert sum(a.steps for a in speculative) < 0.7 * sum(a.new_tokens for a in speculative)


@pytest.mark.usefixtures("cuda", "fresh_home")
def test_a_build_whose_sampler_errs_is_refused(bundle, monkeypatch):
    describe = Chooser.describe

    def with_other_noise(self, rule, root):
        return describe(self, rule and dataclasses.replace(rule, position=9), root)

    monkeypatch.setattr(Chooser, "describe", with_other_noise)
    with pytest.raises(edgespec.BackendError, match="chooses other tokens than its logits give"):
        edgespec.load(bundle, backend="cuda")


@pytest.mark.usefixtures("cuda")
def test_a_draft_model_samples_on_the_device_with_the_targets_noise(bundle, monkeypatch):
    options = {"drafter": "draft-model", "draft_model": bundle, "tree_size": 4}
    with edgespec.load(bundle, backend="cuda", **options) as model:
        monkeypatch.setattr(GpuBackend, "logits", lambda *_: pytest.fail("logits were copied"))
        result = model.generate("a b", temperature=1, repetition_penalty=1.2, seed=3, max_tokens=9)
    assert (result.new_tokens, result.steps) == (9, 2)
