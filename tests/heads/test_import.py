"""`edgespec export --for`: what it prints, which reading it chooses, and what it writes."""

import re
import shutil

import huggingface_hub
import numpy as np
import pytest
import torch

import edgespec
from edgespec import ExportError, head_import
from edgespec.bundle.head_bundle import HeadBundle
from edgespec.bundle.ops import Embed, Head, Linear
from edgespec.bundle.program import TARGET_TABLE
from edgespec.bundle.reading import Reading
from edgespec.head_import import import_head
from edgespec.heads.agreement import Agreement
from edgespec.storage.paths import cache_home
from edgespec_export import export_bundle
from tests.support import checkpoints, heads
from tests.support.commands import assert_one_sentence
from tests.support.hub import Hub

WIDTH = checkpoints.SIZES["hidden_size"]


@pytest.fixture(autouse=True)
def _few_tokens(monkeypatch):
    monkeypatch.setattr(head_import, "_SCORED_TOKENS", 128)


def exported(folder, model, weights="int8"):
    saved = checkpoints.save(folder / "target", model)
    export_bundle(str(saved), folder / "bundle", weights)
    return folder / "bundle"


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """A model whose last layer has no MLP, so that a Kangaroo adapter can equal that layer."""
    model = checkpoints.random_model(num_hidden_layers=4)
    torch.nn.init.zeros_(model.model.layers[3].mlp.down_proj.weight)
    return model, exported(tmp_path_factory.mktemp("deep"), model)


def perfect_adapter(folder, model, prefixes=("",), **fields):
    own = re.compile(r"model\.(layers\.3\.(input_layernorm|self_attn)|norm)\.")
    tensors = {
        prefix + name.removeprefix("model.").replace("layers.3", "layers.0"): tensor
        for name, tensor in model.state_dict().items()
        for prefix in prefixes
        if own.match(name)
    }
    config = checkpoints.SIZES | {"num_hidden_layers": 1} | fields
    return heads.save(folder, config, tensors)


def shallow_model():
    """Its next token depends only on the last one."""
    model = checkpoints.random_model()
    for layer in model.model.layers:
        torch.nn.init.zeros_(layer.self_attn.o_proj.weight)
        torch.nn.init.zeros_(layer.mlp.down_proj.weight)
    return model


@pytest.fixture(scope="module")
def shallow(tmp_path_factory):
    return exported(tmp_path_factory.mktemp("shallow"), shallow_model())


def copying_eagle3(folder, bundle):
    """It adds its token's embedding to its state, so a parent's must be normed to leave room."""
    own = {"layer_types": ["sliding_attention"], "sliding_window": 1, "num_key_value_heads": 6}
    config, tensors = heads.load(heads.random_checkpoint(folder, "eagle3", bundle, **own))
    target = shallow_model().state_dict()
    tensors = {name: torch.zeros_like(tensor) for name, tensor in tensors.items()} | {
        "layers.0.input_layernorm.weight": torch.ones(WIDTH),
        "layers.0.self_attn.v_proj.weight": torch.eye(WIDTH, 2 * WIDTH),
        "layers.0.self_attn.o_proj.weight": 100 * torch.eye(WIDTH),
        "norm.weight": target["model.norm.weight"],
        "lm_head.weight": target["lm_head.weight"],
    }
    return heads.save(folder, config, tensors)


def test_the_command_says_what_it_found_and_the_head_drafts(command, deep, tmp_path, fresh_home):
    model, bundle = deep
    folder = perfect_adapter(tmp_path / "adapter", model, max_position_embeddings=300)
    done = command("export", folder, "--for", bundle, "-o", tmp_path / "head")
    assert done.returncode == 0, done.stderr
    manifest = HeadBundle(tmp_path / "head").manifest
    assert (manifest.design.taps, manifest.agreement > 0.9) == ((3,), True)
    lines = done.stdout.splitlines()
    assert lines[0].startswith(f"{tmp_path / 'head'}: adapter for target, int8, ")
    assert lines[1] == "Read as Kangaroo, with taps 3, RoPE base 10000"
    assert lines[2].startswith(
        f"Its first guess agrees with the target on {manifest.agreement:.1%}"
    )
    assert lines[3].startswith("That beat what the checkpoint implies, taps 2, RoPE base 10000: ")
    assert lines[4].startswith("Not clearly better with taps 1, ")
    assert "300 positions" in lines[5]
    assert ("--draft-head" in done.stderr, "Building" in done.stderr) == (True, False)
    assert sorted(p.name for p in (tmp_path / "head").iterdir()) == ["manifest.json", "weights.bin"]
    assert not (cache_home() / "builds").exists()

    options = {"draft_head": tmp_path / "head", "drafter": "kangaroo", "tree_size": 8}
    answers = []
    for each in (options, {"drafter": "none"}):
        with edgespec.load(bundle, **each) as loaded:
            answers.append(loaded.generate("Hello", max_tokens=24, temperature=0))
    assert answers[0].token_ids == answers[1].token_ids
    assert answers[0].steps < answers[1].steps


def test_agreement_finds_the_rope_base_that_training_used(deep, tmp_path):
    model, bundle = deep
    folder = perfect_adapter(tmp_path / "adapter", model, exit_layer=3, rope_theta=20.0)
    lines = []
    manifest = import_head(str(folder), bundle, tmp_path / "head", report=lines.append)
    assert (lines[0], manifest.agreement > 0.9) == (
        "Read as Kangaroo, with taps 3, RoPE base 10000",
        True,
    )


def test_a_config_without_a_rope_base_may_mean_the_targets(tmp_path):
    model = checkpoints.random_model(rope_theta=30.0)
    torch.nn.init.zeros_(model.model.layers[1].mlp.down_proj.weight)
    model.model.layers.extend([model.model.layers[1]] * 2)
    folder = perfect_adapter(tmp_path / "adapter", model, exit_layer=1)
    del model.model.layers[2:]
    lines = []
    import_head(str(folder), exported(tmp_path, model), tmp_path / "head", report=lines.append)
    assert lines[0] == "Read as Kangaroo, with taps 1, RoPE base 30"


def test_the_second_guess_decides_norm_output(shallow, tmp_path):
    folder, lines = copying_eagle3(tmp_path / "eagle3", shallow), []
    import_head(str(folder), shallow, tmp_path / "head", report=lines.append)
    # This head ignores its taps and RoPE, so those stay as it states them.
    assert (
        lines[0] == "Read as EAGLE-3 (speculators), with taps 0,1,2, norm_output on, RoPE base 700"
    )
    assert "norm_output off" in lines[2]


def test_cats_is_judged_by_its_verifier_too(deep, tmp_path):
    model, bundle = deep
    prefixes, lines = ("drafter.", "verifier."), []
    folder = perfect_adapter(tmp_path / "cats", model, prefixes, exit_layer=2, verifier_layer=3)
    import_head(str(folder), bundle, tmp_path / "head", trusted=True, report=lines.append)
    first, second = map(float, re.findall(r"([\d.]+)%", lines[1]))
    assert first < 70 < 90 < second


@pytest.mark.parametrize(
    ("flags", "reading"),
    [
        (
            ["--taps=2,0,1", "--no-norm-output", "--rope-base=5e5"],
            "2,0,1, norm_output off, RoPE base 500000",
        ),
        (["--trust"], "0,1,2, norm_output off, RoPE base 700"),
    ],
)
def test_flags_leave_nothing_to_try(command, shallow, tmp_path, flags, reading):
    folder = copying_eagle3(tmp_path / "eagle3", shallow)
    done = command("export", folder, "--for", shallow, "-o", tmp_path / "head", *flags)
    assert f"with taps {reading}\n" in done.stdout
    assert done.stderr.count("Trying it") == 1


def test_a_reading_wins_only_by_more_than_luck():
    def agreement(hits):
        return Agreement(np.isin(np.arange(100), hits), None, 0.05)

    stated = agreement(range(50))
    assert not agreement(range(53)).beats(stated)
    assert not agreement(range(20, 80)).beats(stated)
    assert agreement(range(60)).beats(stated)
    assert [agreement(range(n)).is_near_chance for n in (0, 9, 10)] == [True, True, False]


def test_a_quantised_target_keeps_its_head_but_a_rotated_one_does_not(command, shallow, tmp_path):
    folder, overrides = copying_eagle3(tmp_path / "eagle3", shallow), Reading((0, 1, 2), True, 700)
    model = shallow_model()
    narrow = exported(tmp_path / "int4", model, "int4")
    assert import_head(str(folder), narrow, tmp_path / "head", overrides=overrides).agreement > 0.7

    # The model computes the same, since its layers add nothing.
    for module in (model.model.embed_tokens, model.model.norm, model.lm_head):
        module.weight.data = module.weight.data.roll(1, -1)
    rotated, before = exported(tmp_path / "rotated", model), HeadBundle(tmp_path / "head").id
    done = command("export", folder, "--for", rotated, "-o", tmp_path / "head")
    assert_one_sentence(done, "eagle3 agrees with target", "near chance", "rotated", "--trust")
    assert HeadBundle(tmp_path / "head", recheck=True).id == before
    assert not list(tmp_path.glob(".head*"))


def bits_by_kind(design):
    operators = [op for program in design.programs.values() for op in program.operators]
    weighted = [op for op in operators if isinstance(op, Embed | Linear | Head)]
    return {(type(op), op.weight.bits) for op in weighted if op.weight != TARGET_TABLE}


@pytest.mark.parametrize(
    ("target", "weights", "bits", "table_bits"),
    [("int4", None, 4, 8), ("fp16", None, 16, 16), ("int4", "int8", 8, 8)],
)
def test_it_is_stored_as_its_target_is(bundles, tmp_path, target, weights, bits, table_bits):
    head = heads.random_head(tmp_path / "head", "dspark", bundles[target], weights=weights)
    design = HeadBundle(head).manifest.design
    assert bits_by_kind(design) == {(Linear, bits), (Embed, table_bits), (Head, table_bits)}
    assert {matrix.bits for matrix in design.block.markov} == {table_bits}


@pytest.mark.parametrize("weights", ["int8", "fp32"])
def test_copies_of_the_targets_tables_are_borrowed(bundles, tmp_path, weights):
    folder = heads.random_checkpoint(tmp_path / "dspark", "dspark", bundles[weights])
    config, tensors = heads.load(folder)
    model, lines = checkpoints.random_model().bfloat16(), []
    tensors["embed_tokens.weight"] = model.model.embed_tokens.weight.data
    heads.save(folder, config, tensors | {"lm_head.weight": model.lm_head.weight.data})
    options = {"trusted": True, "report": lines.append}
    manifest = import_head(str(folder), bundles[weights], tmp_path / "head", **options)
    assert {kind for kind, _ in bits_by_kind(manifest.design)} == {Linear}
    assert "Its confidence head is not used" in lines[-1]


def test_only_an_earlier_head_is_replaced(bundle, tmp_path):
    head, copy = tmp_path / "head", shutil.copytree(bundle, tmp_path / "bundle")
    folder = heads.random_checkpoint(tmp_path / "medusa", "medusa", bundle)
    heads.random_head(head, "eagle", bundle)
    assert import_head(str(folder), bundle, head, trusted=True).design.method == "medusa"
    with pytest.raises(ExportError, match="is a draft head, which would be lost"):
        export_bundle(str(folder), head)
    (head / "notes.txt").write_text("mine")
    before = {path: path.read_bytes() for path in tmp_path.glob("*/*")}
    for output, cause in [
        (head, "holds notes.txt"),
        (folder, "holds config.json"),
        (copy, "is a bundle"),
        (head / "notes.txt", "is a file"),
    ]:
        with pytest.raises(ExportError, match=f"{cause}.*choose another --output"):
            import_head(str(folder), copy, output, trusted=True)
    assert {path: path.read_bytes() for path in tmp_path.glob("*/*")} == before


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "downloads"))
    with Hub() as hub:
        yield hub


def test_a_revision_on_the_hub_whose_mask_token_is_only_in_its_targets(hub, tmp_path):
    model = checkpoints.random_model(vocab_size=416)
    hub.publish("owner/model", checkpoints.save(tmp_path / "model", model))
    export_bundle("owner/model", bundle := tmp_path / "bundle")
    hub.publish("owner/model", checkpoints.save(tmp_path / "later"))
    hub.publish("owner/head", heads.random_checkpoint(tmp_path / "main", "medusa", bundle))
    fields = {"vocab_size": 416, "mask_token_id": 410}
    hub.publish(
        "owner/head", heads.random_checkpoint(tmp_path / "v2", "dflash", bundle, **fields), "v2"
    )
    import_head("owner/head", bundle, tmp_path / "head", revision="v2", trusted=True)
    head = HeadBundle(tmp_path / "head")
    assert (head.manifest.source, head.manifest.target.model) == ("owner/head", "owner/model")
    mask = head.weights.read(head.manifest.design.block.mask_embedding)
    assert mask.tolist() == model.model.embed_tokens.weight[410].tolist()


def test_a_model_on_the_hub_is_refused_before_its_weights_come(hub, checkpoint, bundle, tmp_path):
    hub.publish("owner/model", checkpoint)
    with pytest.raises(ExportError, match="owner/model is a whole model"):
        import_head("owner/model", bundle, tmp_path / "head")
    assert "model.safetensors" not in hub.sent


def test_two_adapters_on_the_hub(hub, deep, tmp_path):
    model, bundle = deep
    perfect_adapter(tmp_path / "both/drafter", model, exit_layer=1, rope_theta=50.0)
    perfect_adapter(tmp_path / "both/verifier", model, exit_layer=3)
    hub.publish("owner/cats", tmp_path / "both")
    lines = []
    import_head("owner/cats", bundle, tmp_path / "head", trusted=True, report=lines.append)
    assert lines[0] == "Read as CATS, with taps 1,3, RoPE base 50"
    # The verifier kept its own base.
    assert float(re.findall(r"([\d.]+)%", lines[1])[1]) > 90
