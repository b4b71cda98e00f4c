"""Caches, chats and drafters on models whose state cannot be rewound, or that have windows."""

import itertools
import random
import threading
from ctypes import c_int32

import pytest

import edgespec
from edgespec.decoding.snapshots import snapshot_places
from edgespec_export import export_bundle
from tests.support import checkpoints, own_heads, sharing
from tests.support.heads import random_head
from tests.support.marks import exhaustive_only

# Like Qwen3.5's, it opens an answer with what a history leaves out.
TEMPLATE = checkpoints.CHATML.replace("assistant\n{% endif", "assistant\n<think></think>{% endif")
SYSTEMS = [checkpoints.TEXT[start : start + 400] for start in (0, 700, 1400)]
RECURRENT = ["qwen3_5_text", "lfm2"]
NEVER = threading.Event()


@pytest.fixture(scope="module")
def bundle_of(tmp_path_factory):
    def export(family, output):
        folder = checkpoints.save(
            tmp_path_factory.mktemp(family),
            checkpoints.random_model(family),
            lambda folder: checkpoints.save_byte_level_tokenizer(folder, TEMPLATE),
        )
        export_bundle(str(folder), output, "int8")

    shared = sharing.run_folder(tmp_path_factory)
    return lambda family: sharing.made_once(
        shared / f"chat-{family}", lambda to: export(family, to)
    )


def steps(model, prompt, caller, system=None, preempting=None, **options):
    options = {"max_tokens": 12, "temperature": 1, "seed": 1, "logprobs": 0} | options
    generation = model.input_processor.make(prompt, system, False, options)
    return model.steps(generation, NEVER, caller, 32, preempting)


def answer(model, prompt, caller=None, system=None, **options):
    return [*steps(model, prompt, caller, system, **options)][-1].result


def plainly(fresh, *arguments, **options):
    fresh.forget_cache()
    result = answer(fresh, *arguments, **options)
    assert result.cached_tokens == 0
    return result.logprobs


@pytest.mark.parametrize("caller", [None, "kiosk"])
@pytest.mark.parametrize("family", [*RECURRENT, "gemma4_text"])
def test_each_turn_of_a_chat_reuses_the_last(bundle_of, family, caller):
    bundle = bundle_of(family)
    model, fresh = edgespec.load(bundle, tree_size=8), edgespec.load(bundle, drafter="none")
    chat, last = [{"role": "system", "content": SYSTEMS[0]}], None
    for turn in range(4):
        chat.append({"role": "user", "content": SYSTEMS[1][60 * turn : 60 * turn + 70]})
        result = answer(model, chat, caller)
        assert result.logprobs == plainly(fresh, chat)
        assert last is None or last.prompt_tokens - 24 < result.cached_tokens < last.prompt_tokens
        chat.append({"role": "assistant", "content": "So it is."})
        last = result
    assert answer(model, "Why?", caller, SYSTEMS[0]).cached_tokens > 150


@pytest.mark.parametrize("megabytes", [0, 1])
@pytest.mark.parametrize("family", RECURRENT)
def test_any_order_of_callers_and_interruptions_gives_plain_decoding(bundle_of, family, megabytes):
    assert_any_order_gives_plain_decoding(bundle_of(family), megabytes)


@pytest.mark.parametrize("megabytes", [exhaustive_only(0), 1])
@pytest.mark.parametrize("drafter", ["mtp", exhaustive_only("racer-merged")])
@pytest.mark.parametrize("family", ["qwen3_5_text", exhaustive_only("gemma4_text")])
def test_so_it_does_with_the_familys_own_head(bundle_of, family, drafter, megabytes, tmp_path):
    bundle = bundle_of(family)
    head = own_heads.random_head(tmp_path, checkpoints.random_model(family), bundle)
    assert_any_order_gives_plain_decoding(bundle, megabytes, draft_head=head, drafter=drafter)


def assert_any_order_gives_plain_decoding(bundle, megabytes, **options):
    chance = random.Random(megabytes)
    model = edgespec.load(bundle, prefix_cache_mb=megabytes, tree_size=8, **options)
    fresh, reused = edgespec.load(bundle, drafter="none"), 0
    preempting, is_preempted = c_int32(), itertools.cycle([False, False, True])
    for _ in range(25):
        asked = [
            (chance.choice(SYSTEMS)[: chance.choice([5, 300])], chance.choice("ab"), system)
            for system in chance.choices(SYSTEMS[:2], k=chance.choice([1, 1, 3]))
        ]
        streams = {index: steps(model, *each, preempting) for index, each in enumerate(asked)}
        while streams:
            index = chance.choice(list(streams))
            if result := next(streams[index]).result:
                del streams[index]
                assert result.logprobs == plainly(fresh, *asked[index])
                reused += result.cached_tokens > 0
            elif next(is_preempted):
                preempting.value = 1
                assert not next(streams[index]).token_ids
                preempting.value = 0
    assert reused >= (10 if megabytes else 1)


def test_a_snapshot_serves_only_its_caller(bundle_of):
    model = edgespec.load(bundle_of("qwen3_5_text"), prefix_cache_mb=1)
    hits = [answer(model, "Why?", caller, SYSTEMS[0]).cached_tokens > 0 for caller in "abab"]
    assert hits == [False, False, True, True]


def test_where_two_prompts_part_is_kept_for_the_third(bundle_of):
    model = edgespec.load(bundle_of("qwen3_5_text"))
    results = [
        model.generate(SYSTEMS[0] + end, raw=True, max_tokens=2) for end in ("#a", "$b", "%c")
    ]
    assert [r.cached_tokens for r in results] == [0, 0, len(checkpoints.encode(SYSTEMS[0]))]


@pytest.mark.parametrize("family", RECURRENT)
def test_an_interrupted_answer_computes_nothing_twice(bundle_of, family):
    model = edgespec.load(bundle_of(family), drafter="none")
    stream, backend = steps(model, SYSTEMS[0], "a"), model._decoder.backend
    while not next(stream).token_ids:
        pass
    answer(model, "Stop.", "b")
    backend.prefill = None
    assert [*stream][-1].result.new_tokens == 12


def test_a_warm_prompt_serves_every_caller(bundle_of):
    bundle = bundle_of("qwen3_5_text")
    model, fresh = edgespec.load(bundle), edgespec.load(bundle, drafter="none")
    warm = checkpoints.encode(f"<|im_start|>system\n{SYSTEMS[0]}<|im_end|>\n")
    model._decoder.pin(warm)
    for caller in "abc":
        answer(model, "How?", caller, SYSTEMS[1])
        result = answer(model, "Why?", caller, SYSTEMS[0])
        assert result.cached_tokens == len(warm)
        assert result.logprobs == plainly(fresh, "Why?", caller, SYSTEMS[0])


def test_a_step_that_was_kept_but_not_noted_spoils_no_snapshot(bundle_of):
    """As after Ctrl-C between the two."""
    bundle = bundle_of("lfm2")
    model, fresh = edgespec.load(bundle, prefix_cache_mb=1), edgespec.load(bundle, drafter="none")
    options = {"raw": True, "max_tokens": 5, "logprobs": 0, "temperature": 0}
    model.generate(SYSTEMS[0], **options | {"max_tokens": 1})
    model._decoder.backend.append([5])
    longer = SYSTEMS[0] + "\n\nAnd so"
    assert model.generate(longer, **options).logprobs == fresh.generate(longer, **options).logprobs


@pytest.mark.parametrize("family", RECURRENT)
def test_as_its_own_draft_model_it_guesses_right(bundle_of, family):
    bundle = bundle_of(family)
    model = edgespec.load(bundle, drafter="draft-model", draft_model=bundle, tree_size=8)
    result = answer(model, "Why?", max_tokens=40)
    assert result.logprobs == plainly(edgespec.load(bundle, drafter="none"), "Why?", max_tokens=40)
    assert result.mean_accepted > 5


def test_a_draft_head_follows_snapshots_and_interruptions(bundle_of, tmp_path):
    bundle = bundle_of("qwen3_5_text")
    head = random_head(tmp_path / "head", "eagle", bundle)
    model = edgespec.load(bundle, draft_head=head, drafter="eagle", tree_size=8)
    fresh = edgespec.load(bundle, drafter="none")
    answer(model, "How?", "a", SYSTEMS[0])
    stream = steps(model, "Why?", "a", SYSTEMS[0])
    while not next(stream).token_ids:
        pass
    answer(model, "Stop.", "b")
    result = [*stream][-1].result
    assert result.cached_tokens > 150
    assert result.logprobs == plainly(fresh, "Why?", "a", SYSTEMS[0])


def test_snapshots_are_taken_only_where_they_save_work():
    assert snapshot_places(0, [100, 150, 300], 0, 305) == [100, 300]
    assert snapshot_places(100, [100, 150, 300], 200, 305) == [200, 300]
    assert snapshot_places(290, [100, 300], 292, 305) == []
    assert snapshot_places(0, [10, 20], 0, 25) == snapshot_places(0, [100], 0, 100) == []
