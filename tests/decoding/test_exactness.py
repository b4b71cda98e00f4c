"""Speculation returns the tokens of plain decoding, from the very same logits."""

import pytest

import edgespec
from edgespec.backends.cpu.backend import CpuBackend
from tests.support import targets
from tests.support.checkpoints import VOCAB_SIZE
from tests.support.drafters import RandomTreeDrafter

# The answer crosses position 128, where a KV block ends.
PROMPT = "The robot carries the box to the door. " * 5
GREEDY = {"temperature": 0}
SEEDED = {"temperature": 0.4, "top_k": 30, "top_p": 0.9, "min_p": 0.01, "seed": 5}


@pytest.fixture
def chosen_from(monkeypatch):
    """The logits behind each token that is chosen."""
    seen, choose = [], CpuBackend.choose

    def spy(self, row, *arguments):
        seen.append(self.logits(row).tobytes())
        return choose(self, row, *arguments)

    monkeypatch.setattr(CpuBackend, "choose", spy)
    return seen


@pytest.mark.other_isas_only_with(weights=["int8"], sampling=[GREEDY])
@pytest.mark.parametrize("weights", ["int8", "int4", "fp16", "fp32"])
@pytest.mark.parametrize(
    "sampling", [GREEDY, SEEDED | {"repetition_penalty": 1.2}], ids=["greedy", "seeded"]
)
def test_every_format_instruction_set_and_thread_count(
    isa, bundles, weights, sampling, chosen_from, exhaustive
):
    def run(answers=1, **options):
        with edgespec.load(bundles[weights], **options) as model:
            for _ in range(answers):
                chosen_from.clear()
                result = model.generate(PROMPT, max_tokens=40, **sampling)
        return result, list(chosen_from)

    plain, plain_logits = run(drafter="none", threads=1)
    assert plain.prompt_tokens < 128 < plain.prompt_tokens + plain.new_tokens
    for threads in (1, 2, 3) if exhaustive or isa == targets.HOST_ISAS[0] else (3,):
        # RACER has something to retrieve the second time, however random the text.
        racer = run(answers=2, drafter="racer", tree_size=4 * threads, threads=threads)
        drafter = RandomTreeDrafter(plain.token_ids, VOCAB_SIZE)
        for result, logits in (racer, run(drafter=drafter, tree_size=64, threads=threads)):
            assert result.token_ids == plain.token_ids
            assert logits == plain_logits
            assert result.mean_accepted > 1.5


@pytest.mark.parametrize("tree_size", [1, 2, 3, 8, 17, 64, "auto"])
@pytest.mark.parametrize("sampling", [GREEDY, SEEDED], ids=["greedy", "seeded"])
def test_every_tree_size_up_to_a_full_context(bundle, tree_size, sampling):
    plain, racer = (
        edgespec.load(bundle, drafter=drafter, tree_size=tree_size, context=150)
        for drafter in ("none", "racer")
    )
    expected = plain.generate(PROMPT, **sampling)
    assert (expected.finish_reason, expected.prompt_tokens + expected.new_tokens) == ("length", 150)
    for _ in range(2):
        result = racer.generate(PROMPT, **sampling)
        assert (result.token_ids, result.text) == (expected.token_ids, expected.text)
