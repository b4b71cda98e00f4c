"""The shapes that an import's headers and configs foretell, against the bundle that it becomes."""

import pytest

from edgespec.sizing.contents import formats_of
from edgespec_export import outline_bundle
from tests.export.test_gguf import MODELS, tiny
from tests.export.test_lora import VARIANTS, train
from tests.support import checkpoints, ggufs, quantisers
from tests.support.commands import assert_one_sentence
from tests.support.ggufs import Kind
from tests.support.imports import export, read_vector, save_checkpoint
from tests.support.marks import exhaustive_only

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def assert_foretold(model, folder, weights=None, **options):
    outline = outline_bundle(str(model), weights, **options)
    bundle = export(model, folder, weights, **options).bundle
    manifest = bundle.manifest
    assert formats_of(outline.graph) == formats_of(bundle.read_graph())
    assert outline.weights == manifest.weights
    assert (outline.source, outline.sizes) == (manifest.source, manifest.sizes)


def sample(names, *quick):
    return [name if name in quick else exhaustive_only(name) for name in names]


@pytest.mark.parametrize(
    "name",
    sample(
        quantisers.VARIANTS,
        *("awq", "gptq-act-order", "gptq-3-bit", "modelopt-awq"),
        *("compressed-w4a16", "compressed-nvfp4"),
    ),
)
def test_quantised_checkpoints(name, tmp_path):
    config, tensors, _ = read_vector(name)
    assert_foretold(save_checkpoint(tmp_path / "model", config, tensors), tmp_path)


@pytest.mark.parametrize("name", sample(MODELS, "granite-4", "granitemoe", "mixtral", "qwen3moe"))
def test_gguf_architectures(name, tmp_path):
    family, fields = MODELS[name]
    path = ggufs.write(tmp_path / "m.gguf", tiny(family, **fields), lambda _: Kind.Q4_0)
    assert_foretold(path, tmp_path)


@pytest.mark.parametrize("weights", [None, "int4", "int8"])
def test_a_gguf_file_of_several_types(weights, tmp_path):
    def kind(name):
        return Kind.Q5_0 if "attn_v" in name or "0.ffn_down" in name else Kind.Q4_1

    assert_foretold(ggufs.write(tmp_path / "m.gguf", tiny(), kind), tmp_path, weights)


def test_flags_that_cannot_change_copied_weights_are_refused(command, tmp_path):
    path = ggufs.write(tmp_path / "m.gguf", tiny(), lambda _: Kind.Q4_0)
    exporting = ["export", path, "-o", tmp_path / "bundle", "--prior-seconds", 0]
    for arguments in (["info", path], exporting):
        assert_one_sentence(command(*arguments, "--bits", 6), "leave out --bits")
    assert_one_sentence(command(*exporting, "--calibration", __file__), "leave out --calibration")


@pytest.mark.parametrize("name", sample(VARIANTS, "tied-head", "tied-saved-embedding", "kept-tied"))
def test_adapters(name, tmp_path):
    fields, settings = VARIANTS[name]
    model = checkpoints.random_model(**fields)
    train(model, tmp_path / "tuned", **settings)
    base = checkpoints.save(tmp_path / "base", model)
    assert_foretold(base, tmp_path, adapter=str(tmp_path / "tuned"))


def test_an_adapter_widens_the_matrices_that_it_changes(tmp_path):
    base = ggufs.write(tmp_path / "m.gguf", tiny(), lambda _: Kind.Q4_0)
    train(tiny(), tmp_path / "tuned", target_modules=["q_proj"])
    assert_foretold(base, tmp_path, adapter=str(tmp_path / "tuned"))
