"""Gemma, LFM2 and Qwen3.5 from GGUF files, against transformers on the stored weights."""

import contextlib
import json
import random

import gguf
import pytest
import tokenizers
import torch
import transformers

import edgespec
from edgespec.head_import import add_own_head, import_head
from edgespec.opening import open_tokenizer
from edgespec_export.description import outline_bundle
from tests.export.test_gguf import IN_BLOCKS, TEXT, TOKENS
from tests.heads import test_oracles
from tests.support import checkpoints, ggufs, own_heads
from tests.support.ggufs import Kind
from tests.support.imports import assert_refused, export
from tests.support.marks import exhaustive_only

SLIDING, FULL = "sliding_attention", "full_attention"
# With twice the key heads, the converter's order would be its own inverse.
_HEADS = {"linear_num_value_heads": 6}
_EXPERTS = {"moe_intermediate_size": 32}
# A file states neither which layers slide nor how scores are scaled.
_GEMMA3 = {
    "num_hidden_layers": 7,
    "layer_types": [*[SLIDING] * 5, FULL, SLIDING],
    "query_pre_attn_scalar": 16,
}
MODELS = {
    "gemma 3": ("gemma3_text", _GEMMA3),
    "gemma 4 e2b": ("gemma4_text", {"hidden_size_per_layer_input": 32}),
    "gemma 4 12b": ("gemma4_unified_text", {}),
    "gemma 4 26b": (
        "gemma4_text",
        checkpoints.GEMMA4_26B | _EXPERTS | {"use_double_wide_mlp": False},
    ),
    "lfm2": ("lfm2", {"intermediate_size": 140, "block_multiple_of": 32}),
    "qwen3.5": ("qwen3_5_text", _HEADS),
    "qwen3.5 moe": (
        "qwen3_5_moe_text",
        _HEADS | _EXPERTS | {"shared_expert_intermediate_size": 64},
    ),
}


def tiny(name, **more):
    family, fields = MODELS[name]
    return checkpoints.random_model(family, **IN_BLOCKS | fields | more)


@pytest.mark.parametrize("fused", [True, exhaustive_only(False)])
@pytest.mark.parametrize(
    "name", [n if n in ("gemma 4 e2b", "qwen3.5 moe") else exhaustive_only(n) for n in MODELS]
)
def test_floats_give_the_checkpoints_logits(name, fused, tmp_path):
    model = tiny(name)
    path = ggufs.write(tmp_path / "m.gguf", model, fused=fused)
    assert export(path, tmp_path, "fp32").error(model, TOKENS) < 1e-4


@pytest.mark.parametrize("name", MODELS)
def test_each_family_keeps_its_integers(name, tmp_path):
    model = tiny(name)
    path = ggufs.write(tmp_path / "m.gguf", model, lambda _: Kind.Q4_0)
    exported = export(path, tmp_path)
    others = {kind: result for kind, result in exported.results.items() if result != "int4 exact"}
    table = others.pop("per_layer", None)
    assert table == ("int8 requantised" if name == "gemma 4 e2b" else None)
    assert others.keys() <= {"rates", "shared.share", "experts.router"}
    assert set(others.values()) <= {"fp32 exact"}
    assert exported.error(model, TOKENS) < (0.1 if table else 1e-4)
    planned, written = outline_bundle(str(path)).graph, exported.bundle.read_graph()
    assert list(map(_bits, planned.operators)) == list(map(_bits, written.operators))


def _bits(operator):
    return [value.bits for value in vars(operator).values() if hasattr(value, "bits")]


def test_value_heads_that_share_a_block_are_requantised(tmp_path):
    model = tiny("qwen3.5", linear_value_head_dim=16)
    path = ggufs.write(tmp_path / "m.gguf", model, lambda _: Kind.Q4_0)
    assert "requantised  0,2" in export(path, tmp_path).report
    assert export(path, tmp_path, "fp32").error(model, TOKENS) < 1e-4


@pytest.mark.exhaustive
def test_gemma_3_27b_is_known_by_its_depth(tmp_path):
    types = [FULL if layer % 6 == 5 else SLIDING for layer in range(62)]
    model = tiny("gemma 3", num_hidden_layers=62, layer_types=types, head_dim=32)
    path = ggufs.write(tmp_path / "m.gguf", model)
    assert export(path, tmp_path, "fp32").error(model, TOKENS) < 1e-3


@pytest.mark.parametrize(
    ("name", "fields", "pattern"),
    [
        ("gemma 3", {"gemma3.attn_logit_softcapping": 50.0}, "attn_logit_softcapping to 50"),
        ("gemma 4 e2b", {"gemma4.rope.dimension_count_swa": 8}, "dimension_count_swa to 8"),
        ("gemma 4 e2b", {"gemma4.attention.head_count_kv": [2] * 5 + [1]}, "head_count_kv"),
        ("gemma 4 e2b", {"gemma4.attention.sliding_window_pattern": [True]}, "damaged.*pattern"),
        ("lfm2", {"lfm2.attention.sliding_window": 30}, "sliding_window to 30"),
        ("qwen3.5", {"qwen35.pooling_type": 3}, "pooling_type to 3"),
        ("qwen3.5", {"qwen35.ssm.group_count": 4}, "linear_num_key_heads"),
    ],
    ids=str,
)
def test_variants_are_refused_by_name(name, fields, pattern, tmp_path):
    assert_refused(ggufs.write(tmp_path / "m.gguf", tiny(name), fields=fields), tmp_path, pattern)


@pytest.mark.parametrize(
    "name", [exhaustive_only(n) for n in ("gemma 4 26b", "lfm2", "qwen3.5 moe")]
)
def test_any_setting_gives_an_error_or_a_model(name, tmp_path):
    model, path = tiny(name), tmp_path / "m.gguf"
    stated = gguf.GGUFReader(ggufs.write(tmp_path / "whole.gguf", model)).fields
    for key in (key for key in stated if not key.startswith(("GGUF", "general", "tokenizer"))):
        for value in (None, 0, 2**31 - 1):
            with contextlib.suppress(edgespec.EdgespecError):
                outline_bundle(str(ggufs.write(path, model, fields={key: value})))


@pytest.mark.parametrize("name", [exhaustive_only("qwen3.5"), "qwen3.5 moe"])
def test_the_mtp_head_matches_a_reference(name, tmp_path):
    model = tiny(name, vocab_size=test_oracles.PADDED_SIZE)
    mtp = own_heads.Mtp(model)
    path = ggufs.write(tmp_path / "m.gguf", model, lambda _: Kind.Q8_0, mtp=mtp, fused=True)
    bundle = export(path, tmp_path, "fp32").bundle.path
    import_head(str(path), bundle, tmp_path / "head", trusted=True)
    target = test_oracles.Target(model, path, bundle)
    with torch.no_grad():
        assert test_oracles.error(tmp_path / "head", target, mtp) < 1e-3


def test_a_files_mtp_head_becomes_the_bundles_own(tmp_path, caplog):
    model, mtp = own_heads.model_with_good_mtp(**IN_BLOCKS)
    whole = ggufs.write(tmp_path / "m.gguf", model, lambda _: Kind.Q4_0, mtp=mtp)
    without, bundle = ggufs.write(tmp_path / "no.gguf", model), export(whole, tmp_path).bundle
    assert add_own_head(str(without), bundle) is None
    assert add_own_head(str(whole), bundle).agreement > 0.5
    assert "MTP" not in caplog.text
    with pytest.raises(edgespec.ExportError, match="holds no MTP head"):
        import_head(str(without), bundle.path, tmp_path / "head")

    # As the converter writes it with --mtp.
    model.model.layers = model.model.layers[:0]
    alone = ggufs.write(tmp_path / "mtp-m.gguf", model, mtp=mtp)
    assert_refused(alone, tmp_path / "other", "--for BUNDLE")
    assert import_head(str(alone), bundle.path, tmp_path / "head").agreement > 0.5


def test_a_vision_models_file_takes_only_text(tmp_path, caplog):
    model, shown = tiny("lfm2"), "{% if part and part.type == 'image' %}<image>{% endif %}"
    export(ggufs.write(tmp_path / "text.gguf", model), tmp_path)
    path = ggufs.write(
        tmp_path / "m.gguf", model, fields={"tokenizer.chat_template": shown + checkpoints.CHATML}
    )
    export(path, tmp_path, text_only=True)
    assert not caplog.messages
    assert export(path, tmp_path).bundle.manifest.vision is None
    assert caplog.messages == [
        "m holds no vision encoder, and edgespec reads no mmproj, so the bundle takes only text."
    ]


def test_gemma_4s_vocabulary(tmp_path):
    checkpoints.save_sentencepiece_tokenizer(tmp_path)
    slow = transformers.AutoTokenizer.from_pretrained(tmp_path)
    definition = json.loads(slow.backend_tokenizer.to_str())
    spaces = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    definition |= {"normalizer": spaces, "pre_tokenizer": None, "post_processor": None}
    original = tokenizers.Tokenizer.from_str(json.dumps(definition))
    _, fields = ggufs.sentencepiece_vocabulary()
    fields["tokenizer.ggml.tokens"] += ["<|tool_response>", "<turn|>"]
    fields["tokenizer.ggml.token_type"] += [gguf.TokenType.USER_DEFINED, gguf.TokenType.CONTROL]
    fields |= {
        "tokenizer.ggml.model": "gemma4",
        "tokenizer.ggml.merges": [" ".join(pair) for pair in definition["model"]["merges"]],
        "tokenizer.chat_template": checkpoints.CHATML.replace("<|im_end|>", "<turn|>"),
    }
    size = checkpoints.VOCAB_SIZE
    path = ggufs.write(tmp_path / "m.gguf", tiny("gemma 4 12b", vocab_size=size + 2), fields=fields)
    bundle, chooser = export(path, tmp_path).bundle, random.Random(0)
    tokenizer = open_tokenizer(bundle)
    for _ in range(100):
        text = TEXT[(start := chooser.randrange(300)) : start + chooser.randrange(1, 200)]
        assert tokenizer.encode(text) == [1, *original.encode(text).ids]
        assert tokenizer.decode(tokenizer.encode(text)) == text
    assert bundle.manifest.end_ids == [2, size, size + 1]
    assert tokenizer.is_silent(size)
