"""What one caller can learn of another's text."""

import random
import weakref

import pytest

import edgespec
from edgespec.backends.base import KV_BLOCK_TOKENS
from edgespec.decoding.caller import Caller
from edgespec.decoding.prefix_cache import PrefixCache
from edgespec.decoding.speculators import MOST_REMEMBERED_CALLERS
from edgespec.drafters.pld import PromptLookup
from edgespec.drafters.select import readers_of
from tests.support import checkpoints
from tests.support.heads import random_head

END = 0
GUESSES = ["9", "4", "48", "483", "48319"]


@pytest.mark.parametrize(
    ("known", "wanted", "length"),
    [
        ([1, 2, END, 3, 4, 5], [1, 2, END, 3, 4, 9], 3),
        ([1, 2, END, 3, 4, 5, END], [1, 2, END, 3, 4, END], 3),
        ([1, 2, 3], [1, 2, 3, 4, 5, 6], 0),
        ([1, 2, 3], [1, 2, 3, END], 3),
        ([1, 2, 3], [1, 2, 3, 4, END], 3),
        ([END] + [1] * 200, [END] + [1] * 199 + [2], KV_BLOCK_TOKENS),
        ([END] + [1] * 126 + [2], [END] + [1] * 200, 1),
    ],
)
def test_reuse_ends_after_a_message_or_a_kv_block(known, wanted, length):
    assert Caller("name", {END}).reusable(known, wanted) == length


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("megabytes", [0, 5])
def test_guesses_under_one_name_show_nothing_of_a_message(bundle, megabytes, raw):
    model = edgespec.load(bundle, drafter="none", prefix_cache_mb=megabytes)

    def seen_after(secret):
        def ask(text):
            return model.generate(text, raw=raw, max_tokens=1, caller="kiosk").cached_tokens

        counts = []
        for guess in GUESSES:
            model.forget_cache()
            ask(f"My door code is {secret}")
            texts = [f"My door code is {guess}", "Hello", f"My door code is {guess}<|im_end|>."]
            counts.append([ask(text) for text in texts])
        return counts

    assert seen_after("4831") == seen_after("7052")


def test_a_right_guess_evicts_what_a_wrong_one_does(bundle):
    model = edgespec.load(bundle, drafter="none")
    decoder = model._decoder
    decoder.prefixes = PrefixCache(decoder.backend, 2 * decoder.backend.kv_block_bytes())

    def kept_after(guess):
        model.forget_cache()
        for text in ["code 4831", "other", f"code {guess}", "last"]:
            model.generate(text, raw=True, max_tokens=1, caller="kiosk")
        return [len(block.tokens) for block in decoder.prefixes._by_age]

    assert kept_after("48") == kept_after("70")


def test_callers_keep_their_own_prompts_and_get_the_plain_answers(bundle):
    model = edgespec.load(bundle, tree_size=8, prefix_cache_mb=20)
    plain, chance, asked = edgespec.load(bundle, drafter="none"), random.Random(0), set()
    for _ in range(30):
        caller, start = chance.choice([None, *"abcde"]), chance.choice([0, 700])
        system, question = checkpoints.TEXT[start : start + 350], chance.choice(["Why?", "How?"])
        options = {"system": system, "max_tokens": 8, "logprobs": 0}
        result = model.generate(question, caller=caller, **options)
        assert result.logprobs == plain.generate(question, **options).logprobs
        if (caller, start) in asked:
            assert result.prompt_tokens - result.cached_tokens < 20
        elif all(caller != name for name, _ in asked):
            assert result.cached_tokens == 0
        asked.add((caller, start))


@pytest.mark.parametrize("drafter", readers_of("drafter_state"))
def test_a_drafter_remembers_only_its_own_callers_text(bundle, drafter, tmp_path):
    has_head = drafter in readers_of("draft_head")
    head = random_head(tmp_path / "head", "eagle", bundle) if has_head else None
    model = edgespec.load(bundle, drafter=drafter, tree_size=16, draft_head=head)

    def steps(caller):
        return model.generate("Why?", max_tokens=40, temperature=0, caller=caller).steps

    first, other, again = steps("a"), steps("b"), steps("a")
    assert first == other > again


def test_what_the_operator_warmed_reaches_every_caller(bundle, command, tmp_path):
    (tmp_path / "prompts").write_text("Why?")
    flags = ["--prompts", tmp_path / "prompts", "--max-tokens=40"]
    assert command("warm", bundle, "-o", tmp_path / "state", *flags).returncode == 0
    cold = edgespec.load(bundle, tree_size=16).generate("Why?", max_tokens=40)
    model = edgespec.load(bundle, tree_size=16, drafter_state=tmp_path / "state")
    (steps,) = {model.generate("Why?", max_tokens=40, caller=name).steps for name in "abcdef"}
    assert steps < cold.steps


def test_callers_share_nothing_of_a_draft_models_cache(bundle):
    model = edgespec.load(bundle, draft_model=bundle)
    small = model._decoder.drafter._small.model
    kept, rewind = [], small.rewind
    small.rewind = lambda length: kept.append(length) or rewind(length)
    for caller in "aab":
        model.generate("Why?", max_tokens=1, caller=caller)
    assert [length > 0 for length in kept] == [False, True, False]


def test_the_number_of_drafters_is_bounded_and_a_regular_caller_keeps_its_own(bundle):
    alive = weakref.WeakSet()

    def make():
        alive.add(drafter := PromptLookup())
        return drafter

    model = edgespec.load(bundle, drafter=make, tree_size=4)
    regular = model._decoder.drafter
    for number in range(12):
        model.generate("Why?", max_tokens=1, caller="regular")
        assert model._decoder.drafter is regular
        model.generate("Why?", max_tokens=1, caller=str(number))
    assert len(alive) == MOST_REMEMBERED_CALLERS


def test_a_drafter_is_made_ahead_only_once_there_are_several_callers(bundle):
    made = []

    def make():
        made.append(PromptLookup())
        return made[-1]

    model, counts = edgespec.load(bundle, drafter=make, tree_size=4), []
    for caller in "aabbc":
        model.generate("Why?", max_tokens=1, caller=caller)
        model.prepare_for_new_caller()
        counts.append(len(made))
    assert counts == [1, 1, 3, 3, 4]
    assert model._decoder.drafter is made[2]


def test_one_drafter_object_serves_one_caller(bundle):
    model = edgespec.load(bundle, drafter=PromptLookup(), tree_size=4)
    model.generate("Why?", max_tokens=1, caller="a")
    with pytest.raises(edgespec.EdgespecError, match="drafter's class"):
        model.generate("Why?", max_tokens=1, caller="b")
    with pytest.raises(edgespec.EdgespecError, match="give a string"):
        model.generate("Why?", caller=7)
