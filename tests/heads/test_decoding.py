"""Random heads of every method on a tiny target: the tokens of plain decoding, and sound caches."""

import contextlib
import json
import shutil

import numpy as np
import pytest
import torch
import transformers

import edgespec
from edgespec import loading, opening
from edgespec.decoding.transcribing import hidden_states
from edgespec.drafters.guesser import HeadDrafter
from edgespec.drafters.select import drafters_for
from edgespec.load_options import LoadOptions
from edgespec.service.installer import Installer
from edgespec.service.layout import Layout
from edgespec_export import export_bundle
from tests.support import checkpoints, sharing
from tests.support.commands import assert_one_sentence
from tests.support.drafters import RandomTreeDrafter
from tests.support.heads import random_head
from tests.support.marks import exhaustive_only
from tests.support.schemas import COMMAND
from tests.support.systemd import StandIn

METHODS = ["eagle3", "eagle", "medusa", "dflash", "dspark", "kangaroo", "cats"]
PAIRS = [(m, d) for m in METHODS for d in drafters_for("dflash" if m == "dspark" else m)]
LONG = "The robot carries the box to the door, and comes back. " * 9
SAMPLINGS = [{"temperature": 0}, {"temperature": 0.6, "seed": 5, "repetition_penalty": 1.1}]
LAYERS = 6


def deep_checkpoint(folder, family="llama", **fields):
    model = checkpoints.random_model(family, num_hidden_layers=LAYERS, **fields)
    return checkpoints.save(folder, model)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return sharing.run_folder(tmp_path_factory)


@pytest.fixture(scope="module")
def source(folder):
    return sharing.made_once(folder / "deep", deep_checkpoint)


@pytest.fixture(scope="module")
def target(source, folder):
    return sharing.made_once(
        folder / "deep-int8", lambda to: export_bundle(str(source), to, "int8")
    )


@pytest.fixture(scope="module")
def head_of(target, folder, tmp_path_factory):
    def make(method, to):
        shutil.copytree(random_head(tmp_path_factory.mktemp(method), method, target), to)

    return lambda method: sharing.made_once(folder / f"deep-{method}", lambda to: make(method, to))


def conversation(model):
    """Other requests come between a chat's turns, and the last answer fills the context."""
    results = []
    for sampling in SAMPLINGS:
        chat = [{"role": "system", "content": LONG}, {"role": "user", "content": "Hi"}]
        for _ in range(2):
            results.append(model.generate(chat, max_tokens=12, **sampling))
            chat += [{"role": "assistant", "content": results[-1].text.replace("\0", "")}]
            chat += [{"role": "user", "content": "Go on."}]
            results.append(model.generate("Move.", schema=COMMAND, max_tokens=30, **sampling))
    results.append(model.generate(chat))
    assert results[-1].prompt_tokens + results[-1].new_tokens == model.context
    return results


@pytest.fixture(scope="module")
def plain_results(target):
    with edgespec.load(target, drafter="none", context=400, prefix_cache_mb=8) as model:
        return conversation(model)


@pytest.mark.parametrize(
    "tree_size", [12, exhaustive_only(2), exhaustive_only(64), exhaustive_only("auto")]
)
@pytest.mark.parametrize(("method", "drafter"), PAIRS)
def test_any_head_gives_the_tokens_of_plain_decoding(
    target, head_of, plain_results, method, drafter, tree_size
):
    options = {"drafter": drafter, "tree_size": tree_size, "context": 400, "prefix_cache_mb": 8}
    with edgespec.load(target, draft_head=head_of(method), **options) as model:
        results = conversation(model)
    assert [r.token_ids for r in results] == [r.token_ids for r in plain_results]
    # A head needs the last cached row's hidden state again.
    assert results[2].cached_tokens == plain_results[2].cached_tokens - 1 > 128


class Witness(RandomTreeDrafter):
    """Keeps side paths, and notes what the head guesses at depths 1 and 2 after some steps."""

    reads = HeadDrafter.reads

    def __init__(self, head, script, every):
        super().__init__(script, checkpoints.VOCAB_SIZE)
        self.head, self.every, self.steps, self.guesses = head, every, 0, {}

    def begin(self, history):
        super().begin(history)
        self.prompt_tokens = len(history)

    def draft(self, budget):
        self.steps += 1
        if (
            self.steps % self.every == 0
            and self.head.levels(self.prompt_tokens + self.position) > 1
        ):
            rows = [self.head.guess([-1], [self.root]), self.head.guess([0, 0], [5, 9])]
            self.guesses[self.position] = [(p.ids.tolist(), p.probabilities.tolist()) for p in rows]
        return super().draft(budget)


@pytest.mark.parametrize("method", METHODS)
def test_a_heads_guesses_do_not_depend_on_how_its_cache_was_filled(target, head_of, method):
    """Side paths, rests, a full buffer of states, rewinds and restored KV blocks change no bit."""
    options = LoadOptions(draft_head=head_of(method), record=False)
    with contextlib.closing(loading.open_factory(target, options)) as factory:
        head, asked = factory.resources.draft_head, {"max_tokens": 90, "temperature": 0}
        simple = Witness(head, [], every=1)
        script = factory.model(simple, 1).generate(LONG + "Where?", **asked).token_ids
        for every, earlier in ((1, [LONG + "Why?"]), (14, [LONG + "Where to?", "Hi"])):
            witness = Witness(head, script, every)
            model = factory.model(witness, 64, prefix_bytes=8 << 20)
            for prompt in earlier:
                model.generate(prompt, max_tokens=9)
            witness.guesses.clear()
            result = model.generate(LONG + "Where?", **asked)
            assert (result.token_ids, result.cached_tokens > 128) == (script, True)
            assert witness.guesses
            assert witness.guesses == {at: simple.guesses[at] for at in witness.guesses}


@pytest.mark.parametrize("family", ["llama", "granite"])
def test_hidden_states_match_transformers(tmp_path, family):
    source, taps = deep_checkpoint(tmp_path / "source", family), (4, 0, LAYERS, 2, LAYERS - 1)
    export_bundle(str(source), tmp_path / "bundle", "fp32")
    tokens = checkpoints.encode(LONG)[:150]
    original = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    # The last tap comes before the final norm.
    original.model.norm = torch.nn.Identity()
    with torch.no_grad():
        states = original(torch.tensor([tokens]), output_hidden_states=True).hidden_states
    expected = torch.cat([states[tap][0] for tap in taps], dim=1).numpy()
    backend = opening.open_model(tmp_path / "bundle", LoadOptions(), taps).backend
    np.testing.assert_allclose(
        hidden_states(backend, tokens), expected, atol=1e-4 * np.abs(expected).max()
    )


def test_a_head_repacks_no_weight_of_its_target(target, head_of, fresh_home):
    edgespec.load(target).close()
    (packed,) = fresh_home.rglob("packed.bin")
    before = packed.stat().st_mtime_ns
    for method in ("eagle3", "kangaroo"):
        edgespec.load(target, draft_head=head_of(method)).close()
    assert packed.stat().st_mtime_ns == before
    # Kangaroo's first layers and its LM head are the target's.
    (draft,) = fresh_home.rglob("*-draft/packed.bin")
    assert draft.stat().st_size < packed.stat().st_size / LAYERS / 2


def test_a_head_serves_another_export_of_its_target(source, head_of, tmp_path):
    export_bundle(str(source), tmp_path / "fp32", "fp32")
    expected = edgespec.load(tmp_path / "fp32", drafter="none").generate("Hi", max_tokens=20)
    model = edgespec.load(tmp_path / "fp32", draft_head=head_of("cats"), drafter="cats")
    assert model.generate("Hi", max_tokens=20).token_ids == expected.token_ids


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"hidden_size": 48}, "a width of 72, not 48"),
        ({"intermediate_size": 64}, "the weights differ"),
    ],
)
def test_a_head_for_another_target_is_refused_with_both_names(
    head_of, tmp_path, command, fields, words
):
    export_bundle(str(deep_checkpoint(tmp_path / "stranger", **fields)), tmp_path / "b", "int8")
    done = command("run", tmp_path / "b", "Hi", "--draft-head", head_of("eagle3"))
    assert_one_sentence(done, words)
    assert "deep" in done.stderr.partition("made for")[2].partition("not for stranger")[0]


def test_mistakes_with_a_head_are_named(target, head_of, tmp_path):
    head = head_of("eagle3")
    for bundle, options, words in [
        (
            target,
            {"drafter": "medusa", "draft_head": head},
            "method is eagle3; choose from racer-merged, eagle3",
        ),
        (target, {"drafter": "eagle3"}, "needs a head"),
        (target, {"drafter": "pld", "draft_head": head}, "would not be used"),
        (target, {"draft_head": target}, "pass it as --draft-model"),
        (target, {"draft_head": tmp_path / "nothing"}, "does not exist"),
        (head, {}, "is a draft head and no bundle"),
    ]:
        with pytest.raises(edgespec.EdgespecError, match=words):
            edgespec.load(bundle, **options)


@pytest.mark.parametrize("drafter", [None, "racer-adaptive"])
def test_the_default_merges_the_head(target, head_of, drafter):
    with edgespec.load(target, draft_head=head_of("eagle3"), drafter=drafter) as model:
        assert model.generate("Hi", max_tokens=30).drafter == "racer-merged"


def test_cactus_repeats_its_text_with_a_head(target, head_of):
    model = edgespec.load(target, draft_head=head_of("eagle3"), drafter="eagle3", tree_size=16)
    asked = {"max_tokens": 40, "temperature": 1, "seed": 3}
    first, second = (model.generate(LONG, cactus_delta=1, **asked) for _ in range(2))
    assert first.token_ids == second.token_ids
    assert first.mean_accepted > model.generate(LONG, **asked).mean_accepted


def test_bench_compares_every_drafter_that_can_use_the_head(target, head_of, tmp_path, command):
    (tmp_path / "q.txt").write_text("Hi\nMove on.\n")
    flags = "--questions", tmp_path / "q.txt", "--max-tokens=12", "--draft-head", head_of("eagle")
    done = command("bench", target, "-o", tmp_path / "out", *flags)
    assert done.returncode == 0, done.stderr
    header = json.loads((tmp_path / "out/journal.ndjson").read_text().splitlines()[0])
    methods = set(header["settings"]["methods"])
    assert {"racer-adaptive", "racer-merged", "eagle", "eagle2", "sam-eagle"} <= methods
    assert not {"eagle3", "medusa"} & methods


def test_the_service_switches_a_bundle_and_its_head_together(target, bundle, head_of, tmp_path):
    layout = Layout(tmp_path / "root")
    installer = Installer(layout, StandIn(layout))

    def served_head():
        words = layout.unit.read_text().split()
        return words[words.index("--draft-head") + 1] if "--draft-head" in words else None

    installer.install(target, draft_head=head_of("eagle3"))
    with_head = served_head()
    copy = layout.root / with_head.lstrip("/")
    assert (copy / "weights.bin").read_bytes() == (head_of("eagle3") / "weights.bin").read_bytes()
    with pytest.raises(edgespec.BundleError, match="was made for"):
        installer.install(bundle, draft_head=head_of("eagle3"))
    assert served_head() == with_head
    installer.install(target)
    assert served_head() is None
    installer.roll_back()
    assert served_head() == with_head


def test_a_configured_drafter_must_suit_the_installed_head(target, head_of, tmp_path):
    layout, config = Layout(tmp_path / "root"), tmp_path / "edgespec.toml"
    installer = Installer(layout, None)
    installer.install(target)
    config.write_text('drafter = "medusa"\n')
    with pytest.raises(edgespec.OptionError, match="method is eagle3"):
        installer.install(target, config, draft_head=head_of("eagle3"))
    installer.install(target, config, draft_head=head_of("medusa"))
    with pytest.raises(edgespec.EdgespecError, match="remove that line"):
        installer.roll_back()


def test_build_info_and_cache_know_of_heads(target, head_of, fresh_home, command):
    flags = "--draft-head", head_of("cats")
    assert command("build", target, *flags).returncode == 0
    built = {path: path.stat().st_mtime_ns for path in fresh_home.rglob("*-head-*/packed.bin")}
    assert command("build", target, *flags, "--force").returncode == 0
    assert [path.stat().st_mtime_ns > before for path, before in built.items()] == [True] * 4
    listed = command("cache", "list").stdout
    assert "1 draft head" in listed
    assert "-head-" not in listed
    alone, both = (json.loads(command("info", target, "--json", *f).stdout) for f in ((), flags))
    added = (head_of("cats") / "weights.bin").stat().st_size
    assert both["weights_bytes"] == alone["weights_bytes"] + added
    assert both["kv_cache_bytes"] == alone["kv_cache_bytes"] * (LAYERS + 2) / LAYERS
    assert both["boards"][0]["memory_bytes"] > alone["boards"][0]["memory_bytes"] + added
