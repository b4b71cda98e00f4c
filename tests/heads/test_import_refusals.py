"""Each checkpoint or flag that cannot work is named, and nothing is written."""

import fractions
import json
import shutil

import pytest
import torch

from edgespec import ExportError
from edgespec.head_import import import_head
from edgespec_export.finding import find_model
from tests.support import heads
from tests.support.commands import assert_one_sentence

ONE = torch.ones(1)
VERIFIER = {"speculators_config": {"verifier": {"name_or_path": "Qwen/Qwen3-8B"}}}
MODELOPT = {"eagle_config": {"use_aux_hidden_state": False}}


def assert_refused(folder, bundle, message):
    output = folder.with_name("head")
    with pytest.raises(ExportError, match=message) as refusal:
        import_head(str(folder), bundle, output, trusted=True)
    assert "; " in str(refusal.value)
    assert not list(folder.parent.glob("*head*"))


def case(message, method, fields=(), tensors=(), **options):
    """A tensor that is None is taken out."""
    return pytest.param(method, options, dict(fields), dict(tensors), message, id=message)


@pytest.mark.parametrize(
    ("method", "options", "fields", "tensors", "message"),
    [
        case(
            "for Qwen/Qwen3-8B, with a width of 48, but tiny has 72",
            "eagle3",
            VERIFIER,
            hidden_size=48,
        ),
        case(
            "for vicuna, with a width of 48",
            "medusa",
            {"base_model_name_or_path": "/a/vicuna"},
            hidden_size=48,
        ),
        case(
            "another model, with a vocabulary of 32000, but tiny has 403", "eagle", vocab_size=32000
        ),
        case("a vocabulary of 400, but tiny has 403", "medusa", vocab_size=400),
        case("with 36 layers, but tiny has 2", "dflash", {"num_target_layers": 36}),
        case(
            "layers 1,2,33 of Qwen/Qwen3-8B, but tiny has 2 layers",
            "eagle3",
            VERIFIER,
            taps=[1, 2, 33],
        ),
        case("give --taps one number from 1 to 1", "kangaroo", {"exit_layer": 7}),
        case("a DFlash 2 head", "dflash", tensors={"layers.0.mlp_conv.base_kernel": ONE}),
        case("is a DFlash 2", "dflash", {"architectures": ["DFlash2DraftModel"]}),
        case("markov_head_type is gated", "dspark", {"markov_head_type": "gated"}),
        case("markov_head_type is rnn", "dspark", tensors={"markov_head.joint_proj.weight": ONE}),
        case("an MTP head", "eagle", tensors={"mtp.fc.weight": ONE}),
        case("is an MTP", "eagle", {"text_config": {"mtp_num_hidden_layers": 1}}),
        case("Gemma's layers", "dspark", {"architectures": ["Gemma4DSparkModel"]}),
        case("of the type 'peagle'", "eagle3", {"speculators_model_type": "peagle"}),
        case("use_aux_hidden_state false", "eagle3", MODELOPT),
        case("norms that EAGLE lacks", "eagle", MODELOPT, {"norm.weight": torch.ones(72)}),
        case("parallel_draft_step", "eagle3", {"eagle_config": {"parallel_draft_step": 4}}),
        case("a bias in fc", "eagle3", tensors={"fc.bias": torch.ones(72)}),
        case("both norm_before_fc and fc_norm", "eagle3", fc_norm=True, norm_before_fc=True),
        case(
            "quantised head .see its tensor fc.weight",
            "eagle3",
            tensors={"fc.weight": ONE.to(torch.float8_e4m3fn)},
        ),
        case("packed .*fc.qweight", "eagle3", tensors={"fc.weight": None, "fc.qweight": ONE.int()}),
        case("packed .*fc.weight_scale", "eagle3", tensors={"fc.weight_scale": ONE}),
        case("a tensor enorm.weight that EAGLE-3", "eagle3", tensors={"enorm.weight": ONE}),
        case(
            "a tensor layers.1.* that Kangaroo",
            "kangaroo",
            {"num_hidden_layers": 1},
            num_hidden_layers=2,
        ),
        case("no tensor fc_norm.0.weight", "eagle3", {"fc_norm": True}),
        case("no tensor fc.bias", "eagle", {"bias": True}, bias=False),
        case("no tensor 3.0.linear.weight", "medusa", {"medusa_num_heads": 4}),
        case(
            "no tensor layers.0.self_attn.k_norm",
            "dflash",
            tensors={"layers.0.self_attn.k_norm.weight": None},
        ),
        case("no tensor markov_head.markov_w1", "dflash", {"markov_rank": 8}),
        case(
            "no tensor embed_tokens",
            "eagle3",
            tensors={"embed_tokens.weight": None},
            hidden_size=48,
            target_hidden_size=72,
        ),
        case(
            "gate_proj.weight has the shape .*intermediate_size", "eagle", {"intermediate_size": 9}
        ),
        case("fc.weight .*tapped layers", "eagle3", {"eagle_aux_hidden_state_layer_ids": [0, 1]}),
        case("d2t .* distinct ids", "eagle3", tensors={"d2t": -torch.arange(99)}, vocabulary=99),
        case("d2t .* below 403", "eagle3", tensors={"d2t": torch.full([99], 400)}, vocabulary=99),
        case(
            "lm_head.weight has the shape .*d2t",
            "eagle3",
            tensors={"d2t": torch.ones(98).long()},
            vocabulary=99,
        ),
        case("holds NaN", "eagle", tensors={"fc.bias": torch.full([72], torch.nan)}),
        case("too large for int8", "eagle", tensors={"fc.weight": torch.full([72, 144], 1e9)}),
        case("hidden_act", "eagle", {"hidden_act": "gelu"}),
        case("rope_type", "eagle", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}),
        case("partial_rotary_factor", "eagle", {"partial_rotary_factor": 0.5}),
        case("layer_types", "dflash", {"layer_types": ["linear_attention"]}),
        case("block_size to 65", "dflash", {"block_size": 65}),
        case("guesses nothing", "dflash", {"block_size": 1}),
        case("mask_token_id to null", "dspark", {"mask_token_id": None}),
        case("only 403 rows", "dspark", {"mask_token_id": 403}),
        case('norm_output to "yes"', "eagle3", {"norm_output": "yes"}),
        case("such as .*, are not those of a draft head", "eagle", tensors={"fc.weight": None}),
    ],
)
def test_checkpoints(bundle, tmp_path, method, options, fields, tensors, message):
    folder = heads.random_checkpoint(tmp_path / "source", method, bundle, **options)
    config, own = heads.load(folder)
    kept = {name: tensor for name, tensor in (own | tensors).items() if tensor is not None}
    assert_refused(heads.save(folder, config | fields, kept), bundle, message)


def test_a_pickle_may_hold_only_weights(bundle, tmp_path):
    (folder := tmp_path / "source").mkdir()
    (folder / "config.json").write_text('{"medusa_num_heads": 1}')
    torch.save({"0.0.linear.weight": fractions.Fraction(1, 2)}, folder / "medusa_lm_head.pt")
    assert_refused(folder, bundle, "holds code, which is never run")


def test_what_is_no_heads_checkpoint(bundle, checkpoint, tmp_path):
    folder = tmp_path / "source"
    assert_refused(folder, bundle, "neither a folder nor a Hub id")
    folder.mkdir()
    assert_refused(folder, bundle, "has no config.json")
    (folder / "adapter_config.json").write_text("{}")
    assert_refused(folder, bundle, "a LoRA adapter")
    for name in ("config.json", "model.safetensors"):
        shutil.copy(checkpoint / name, folder)
    assert_refused(folder, bundle, "a whole model .* without --for")
    assert_refused(shutil.copytree(bundle, tmp_path / "bundle"), bundle, "exported already")


@pytest.mark.parametrize("method", [method for method in heads.METHODS if method != "cats"])
def test_a_heads_checkpoint_is_no_model(bundle, tmp_path, method):
    folder = heads.random_checkpoint(tmp_path / "source", method, bundle)
    with pytest.raises(ExportError, match=r"a draft head's checkpoint.* --for BUNDLE"):
        find_model(str(folder))


def test_a_config_as_windows_saves_it(bundle, tmp_path):
    folder = heads.random_checkpoint(tmp_path / "source", "medusa", bundle)
    text = json.dumps(heads.load(folder)[0], indent=1).replace("\n", "\r\n")
    (folder / "config.json").write_text(text, "utf-16")
    assert import_head(str(folder), bundle, tmp_path / "head", trusted=True).source == "source"


@pytest.mark.parametrize(
    ("method", "flags", "words"),
    [
        ("eagle3", ["--bits=5"], "--bits is for exporting a model"),
        ("eagle3", ["--no-build"], "--no-build is for exporting a model"),
        ("eagle3", ["--prior-seconds=60"], "--prior-seconds is for"),
        ("eagle3", ["--adapter=a"], "--adapter is for"),
        ("eagle3", ["--weights=int3"], "no weight format"),
        ("eagle3", ["--revision=main"], "has no revisions"),
        ("eagle3", ["--taps=1,,2"], "as in 2,15,27"),
        ("eagle3", ["--taps=1,2"], "3 numbers from 0 to 2"),
        ("eagle3", ["--taps=1,2,3"], "3 numbers from 0 to 2"),
        ("eagle3", ["--rope-base=nan"], "rope_base"),
        ("eagle3", ["--original=a"], "has no mask token"),
        ("eagle", ["--taps=1"], "--taps does not apply to EAGLE"),
        ("medusa", ["--rope-base=100"], "--rope-base does not apply to Medusa"),
        ("dflash", ["--no-norm-output"], "--norm-output does not apply to DFlash"),
    ],
)
def test_flags(command, bundle, tmp_path, method, flags, words):
    folder = heads.random_checkpoint(tmp_path / "source", method, bundle)
    done = command("export", folder, "--for", bundle, "-o", tmp_path / "head", *flags)
    assert_one_sentence(done, words)
    assert not (tmp_path / "head").exists()


@pytest.mark.parametrize("flag", ["--taps=1", "--no-norm-output", "--trust"])
def test_a_heads_flag_without_a_target(command, checkpoint, tmp_path, flag):
    done = command("export", checkpoint, "-o", tmp_path / "bundle", flag)
    assert_one_sentence(done, flag.partition("=")[0], "add --for BUNDLE")
