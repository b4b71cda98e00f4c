"""The drafters that Qwen3.5 and Gemma 4 come with, and other heads on those families."""

import functools
import json
import shutil

import pytest
import torch

import edgespec
from edgespec import head_import
from edgespec.bundle.reader import Bundle
from edgespec.bundle.target import Target
from edgespec.server.settings import read_settings
from edgespec.service.release import head_to_serve
from edgespec_export import export_bundle
from edgespec_export.training.methods import taps_for
from tests.bundle.test_stored_formats import DATA
from tests.heads.test_oracles import PADDED_SIZE, error
from tests.heads.test_oracles import Target as Exported
from tests.support import checkpoints, heads, own_heads
from tests.support.marks import exhaustive_only
from tests.support.multimodal import multimodal_form

PROMPT = "The robot lifts the box, and the robot lifts"
CLUSTERS = {"use_ordered_embeddings": True, "num_centroids": 28, "centroid_intermediate_top_k": 5}


def exported(model, folder):
    export_bundle(str(folder), folder.with_name("bundle"), "fp32")
    return Exported(model, folder, folder.with_name("bundle"))


def imported(checkpoint, bundle, output=None):
    output = output or bundle.with_name("head")
    head_import.import_head(str(checkpoint), bundle, output, trusted=True)
    return output


def answers_of(bundle, **options):
    with edgespec.load(bundle, **options) as model:
        return [
            model.generate(PROMPT, max_tokens=40, temperature=temperature, seed=1)
            for temperature in (0, 0.8)
        ]


def assert_speculates_exactly(bundle, **options):
    plain, drafted = answers_of(bundle, drafter="none"), answers_of(bundle, tree_size=8, **options)
    assert [each.token_ids for each in drafted] == [each.token_ids for each in plain]
    return drafted[0]


@pytest.mark.parametrize("family", [exhaustive_only("qwen3_5_text"), "qwen3_5_moe_text"])
def test_mtp_matches_a_reference(family, tmp_path):
    model = checkpoints.random_model(family, vocab_size=PADDED_SIZE)
    mtp = own_heads.Mtp(model)
    target = exported(model, own_heads.save_with_mtp(tmp_path / "model", model, mtp))
    with torch.no_grad():
        assert error(imported(target.checkpoint, target.bundle), target, mtp) < 1e-3


@functools.cache
def gemma(family):
    sizes = {"vocab_size_per_layer_input": PADDED_SIZE} if family == "gemma4_text" else {}
    return checkpoints.random_model(family, vocab_size=PADDED_SIZE, **sizes)


@pytest.fixture(scope="module")
def e2b(tmp_path_factory):
    model = gemma("gemma4_text")
    return exported(model, checkpoints.save(tmp_path_factory.mktemp("e2b") / "model", model))


def assert_assistant_matches(target, tmp_path, **fields):
    assistant = own_heads.random_assistant(target.model, **fields)
    assistant.save_pretrained(tmp_path / "assistant")
    head = imported(tmp_path / "assistant", target.bundle, tmp_path / "head")
    oracle = functools.partial(own_heads.assistant_logits, target.model, assistant)
    with torch.no_grad():
        # Past the window, and across a KV block.
        assert error(head, target, oracle, prompt_tokens=126) < 1e-3
    return head


@pytest.mark.parametrize("fields", [exhaustive_only({}), CLUSTERS])
def test_the_assistant_matches_transformers(e2b, fields, tmp_path):
    head = assert_assistant_matches(e2b, tmp_path, **fields)
    assert_speculates_exactly(e2b.bundle, draft_head=head, drafter="mtp")


def test_the_12bs_assistant_matches_transformers(tmp_path):
    model = gemma("gemma4_unified_text")
    target = exported(model, checkpoints.save(tmp_path / "model", model))
    assert_assistant_matches(target, tmp_path, tie_word_embeddings=False)


@pytest.mark.parametrize(
    ("changes", "text_changes", "named"),
    [
        ({"backbone_hidden_size": 80}, {}, "a width of 80"),
        ({}, {"num_key_value_heads": 1}, "1 KV heads of 16 in its sliding_attention layers"),
        ({}, {"enable_moe_block": True}, "enable_moe_block"),
        ({"num_centroids": 27}, {}, "num_centroids"),
        ({"use_ordered_embeddings": False}, {}, "a tensor masked_embedding"),
    ],
)
def test_an_assistant_that_does_not_fit(e2b, changes, text_changes, named, tmp_path):
    own_heads.random_assistant(e2b.model, **CLUSTERS).save_pretrained(tmp_path / "assistant")
    path = tmp_path / "assistant/config.json"
    text = json.loads(path.read_text())["text_config"] | text_changes
    checkpoints.edit_json(path, text_config=text, **changes)
    with pytest.raises(edgespec.ExportError, match=f"{named}.*; "):
        imported(path.parent, e2b.bundle, tmp_path / "head")
    with pytest.raises(edgespec.ExportError, match="--for BUNDLE"):
        export_bundle(str(path.parent), tmp_path / "bundle")


@pytest.fixture(scope="module")
def qwen(tmp_path_factory, command):
    """Exported by the command, from the multimodal form."""
    model, mtp = own_heads.model_with_good_mtp()
    folder = tmp_path_factory.mktemp("qwen") / "model"
    own_heads.save_with_mtp(folder, multimodal_form(model), mtp)
    bundle = folder.with_name("bundle")
    done = command("export", folder, "-o", bundle, "--prior-seconds=0")
    assert done.returncode == 0, done.stderr
    assert "Read as Qwen3.5's MTP head" in done.stdout
    return Exported(model, folder, bundle)


def test_a_bundles_own_head_is_used_unless_it_is_turned_off(qwen):
    merged = assert_speculates_exactly(qwen.bundle)
    alone = assert_speculates_exactly(qwen.bundle, drafter="mtp")
    without = answers_of(qwen.bundle, draft_head="none", tree_size=8)[0]
    assert (merged.drafter, without.drafter) == ("racer-merged", "racer-adaptive")
    assert alone.steps < 0.6 * alone.new_tokens
    assert answers_of(qwen.bundle, drafter="racer", tree_size=2)[0].drafter == "racer"


def test_a_chats_second_turn_reuses_its_first_with_the_head(qwen):
    chat = [{"role": "system", "content": PROMPT * 9}, {"role": "user", "content": PROMPT * 3}]
    with edgespec.load(qwen.bundle, drafter="mtp", tree_size=4) as model:
        first = model.generate(chat, max_tokens=9)
        chat += [{"role": "assistant", "content": "Done."}, {"role": "user", "content": "Go on."}]
        second = model.generate(chat, max_tokens=20)
    with edgespec.load(qwen.bundle, drafter="none") as model:
        assert model.generate(chat, max_tokens=20).token_ids == second.token_ids
    assert second.cached_tokens > 0.9 * first.prompt_tokens
    assert second.steps < 0.6 * second.new_tokens


def test_a_checkpoint_that_is_loaded_gets_its_head_once(qwen, monkeypatch):
    assert answers_of(qwen.checkpoint, tree_size=2)[0].drafter == "racer-merged"
    monkeypatch.delattr(head_import, "import_head")
    assert answers_of(qwen.checkpoint, tree_size=2)[0].drafter == "racer-merged"


def test_a_damaged_own_head_costs_only_speed(qwen, tmp_path, caplog):
    bundle = shutil.copytree(qwen.bundle, tmp_path / "bundle")
    (bundle / "draft-head/weights.bin").write_bytes(b"")
    assert answers_of(bundle, tree_size=2)[0].drafter == "racer-adaptive"
    assert "without the bundle's draft head" in caplog.text
    with pytest.raises(edgespec.BundleError, match="is damaged"):
        edgespec.load(bundle, drafter="mtp")


def test_info_counts_it(command, tmp_path):
    bundle = shutil.copytree(DATA / "bundle-v1", tmp_path / "bundle")
    shutil.copytree(DATA / "head-v1", bundle / "draft-head")
    sizes = [
        json.loads(command("info", bundle, "--json", *flags).stdout)
        for flags in ([], ["--draft-head", DATA / "head-v1"], ["--draft-head=none"])
    ]
    assert sizes[0] == sizes[1] != sizes[2]


@pytest.mark.parametrize(
    ("config", "is_used"),
    [
        ("", True),
        ('drafter = "mtp"', True),
        ('drafter = "racer"', False),
        ('draft_head = "none"', False),
        ('draft_head = "/opt/other"', False),
    ],
)
def test_the_service_takes_it_unless_its_configuration_says_otherwise(
    qwen, config, is_used, tmp_path
):
    (path := tmp_path / "edgespec.toml").write_text(config)
    own = qwen.bundle / "draft-head"
    assert head_to_serve(qwen.bundle, None, path) == (own if is_used else None)
    options = read_settings(path, {}, {"bundle": str(qwen.bundle)}).load_options()
    assert (options.wants_own_head or options.draft_head == own) == is_used


def test_export_replaces_only_a_head_that_it_can_make_again(qwen, command, tmp_path):
    bundle = shutil.copytree(qwen.bundle, tmp_path / "bundle")
    flags = ["export", qwen.checkpoint, "-o", bundle, "--prior-seconds=0", "--no-mtp"]
    assert command(*flags).returncode == 0
    assert not (bundle / "draft-head").exists()
    other = heads.random_checkpoint(tmp_path / "eagle3", "eagle3", bundle)
    imported(other, bundle, bundle / "draft-head")
    assert assert_speculates_exactly(bundle).drafter == "racer-merged"
    assert "draft-head is a draft head that this export would not make" in command(*flags).stderr


def test_a_head_that_guesses_no_better_than_chance_is_left_out(tmp_path, caplog):
    model = checkpoints.random_model("qwen3_5_text")
    target = exported(model, own_heads.save_with_mtp(tmp_path / "m", model, own_heads.Mtp(model)))
    assert head_import.add_own_head(str(target.checkpoint), Bundle(target.bundle)) is None
    assert "lacks the model's MTP head" in caplog.text
    assert not list(target.bundle.glob("*draft-head*"))


def test_early_exits_cannot_borrow_these_layers(qwen, e2b, tmp_path):
    for target, part in [(qwen, "recurrent state"), (e2b, "per-layer embeddings")]:
        with pytest.raises(edgespec.OptionError, match=f"cannot borrow their {part}; "):
            taps_for("kangaroo", Target(Bundle(target.bundle)))
        folder = heads.random_checkpoint(tmp_path / part, "kangaroo", target.bundle)
        with pytest.raises(edgespec.OptionError, match=f"cannot borrow their {part}; "):
            imported(folder, target.bundle, tmp_path / "head")
