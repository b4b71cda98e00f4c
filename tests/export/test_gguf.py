"""GGUF files, against transformers on the weights that the gguf package reads from them."""

import contextlib
import json
import os
import random

import gguf
import numpy as np
import pytest
import tokenizers
import transformers
from huggingface_hub import hf_hub_download

import edgespec
from edgespec import export_cache
from edgespec.opening import open_bundle, open_tokenizer
from edgespec_export.finding import find_model
from edgespec_export.hub import Folder
from edgespec_export.sources.gguf import blocks
from edgespec_export.sources.gguf.model import model_files
from tests.conftest import SMOL
from tests.export.test_families import VARIANTS
from tests.support import checkpoints, ggufs
from tests.support.ggufs import Kind
from tests.support.imports import assert_refused, export
from tests.support.marks import exhaustive_only

TOKENS = np.random.default_rng(0).integers(checkpoints.VOCAB_SIZE, size=80).tolist()
IN_BLOCKS = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
MODELS = {
    **{name: VARIANTS[name] for name in ("llama-3", "llama-tied-with-biases", "llama-linear-rope")},
    **{name: VARIANTS[name] for name in ("qwen2", "qwen3-yarn", "smollm3", "phi-3", "phi-4-mini")},
    "granite": ("granite", {}),
    "granite-4": (
        "granitemoehybrid",
        {"shared_intermediate_size": 96, "tie_word_embeddings": True},
    ),
    "granitemoe": ("granitemoe", {}),
    "mixtral": ("mixtral", {}),
    "qwen3moe": ("qwen3_moe", {"norm_topk_prob": True, "moe_intermediate_size": 32}),
}
LLAMA_3 = VARIANTS["llama-3"][1]
TEXT = (
    "It's 1234567 O'CLOCK,  café 你好 🙂\n\n\tCamelCase a/b//\r\n  x  9 " + checkpoints.TEXT[:2000]
)


def tiny(family="llama", **fields):
    heads = {"head_dim": 16, "num_key_value_heads": 2} if family.startswith("qwen") else {}
    return checkpoints.random_model(family, **fields | IN_BLOCKS | heads)


@pytest.fixture
def write(tmp_path):
    return lambda *arguments, **options: ggufs.write(
        tmp_path / "tiny.gguf", tiny(), *arguments, **options
    )


@pytest.mark.parametrize("name", MODELS)
def test_each_architecture_keeps_its_integers(name, tmp_path):
    family, fields = MODELS[name]
    model = tiny(family, **fields)
    exported = export(ggufs.write(tmp_path / "m.gguf", model, lambda _: Kind.Q4_0), tmp_path)
    # Granite's embedding and Phi-4-mini's queries take a factor, which rounds their scales.
    scaled = {"embedding"} if "granite" in name else {"qkv"} if name == "phi-4-mini" else set()
    results = {kind: result for kind, result in exported.results.items() if "router" not in kind}
    assert results == {kind: f"int4 {'rounded' if kind in scaled else 'exact'}" for kind in results}
    assert exported.error(model, TOKENS) < (0.02 if scaled else 1e-4)
    assert exported.bundle.manifest.weights == "int4"


COPIED = {
    **dict.fromkeys((Kind.Q4_0, Kind.Q4_1), "int4 exact"),
    **dict.fromkeys((Kind.Q5_0, Kind.Q8_0, Kind.IQ4_NL), "int8 exact"),
    Kind.Q4_K: "int4 rounded",
}
KINDS = [k for k in Kind if blocks.can_dequantise(k) and k not in blocks.FLOAT_KINDS]


@pytest.mark.parametrize(
    "kind",
    [k if k in (*COPIED, Kind.Q6_K) else exhaustive_only(k) for k in KINDS],
    ids=lambda kind: kind.name,
)
def test_each_type_of_tensor(kind, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 4}
    model = checkpoints.random_model(num_hidden_layers=1, **sizes)
    path = ggufs.write(tmp_path / "m.gguf", model, lambda n: kind if "down" in n else Kind.Q8_0)
    exported, result = export(path, tmp_path), COPIED.get(kind, "int8 requantised")
    assert exported.results["down"] == result
    stored = exported.bundle.weights.dequantise(exported.bundle.read_graph().operators[-2].weight)
    expected = model.model.layers[0].mlp.down_proj.weight.detach().numpy()
    limit = {"exact": 0, "rounded": 2**-9, "requantised": 1 / 250}[result.split()[1]]
    assert np.abs(stored - expected).max() <= limit * np.abs(expected).max()


@pytest.mark.parametrize("kind", blocks.FLOAT_KINDS, ids=lambda kind: kind.name)
def test_a_file_of_floats_is_a_plain_checkpoint(kind, tmp_path):
    model = tiny()
    path = ggufs.write(tmp_path / "m.gguf", model, lambda _: kind)
    assert export(path, tmp_path, "fp32").error(model, TOKENS) < 1e-4
    exported = export(path, tmp_path)
    plain = export(checkpoints.save(tmp_path / "model", model), tmp_path / "model")
    assert exported.report == ""
    assert exported.bundle.weights.path.read_bytes() == plain.bundle.weights.path.read_bytes()


def test_parts_that_differ_are_widened_and_layers_are_grouped(tmp_path):
    model = tiny(num_hidden_layers=5)

    def kind(name):
        return Kind.Q5_0 if "attn_v" in name and not name.startswith("blk.3") else Kind.Q4_0

    exported = export(ggufs.write(tmp_path / "m.gguf", model, kind), tmp_path)
    lines = [" ".join(line.split()) for line in exported.report.splitlines()]
    assert lines[2:4] == ["qkv Q4_0, Q5_0 int8 exact 0-2,4", "qkv Q4_0 int4 exact 3"]
    assert lines[-1] == "22 matrices: 22 exact, 0 rounded, 0 requantised"
    assert exported.error(model, TOKENS) < 1e-4


def test_experts_whose_gate_and_up_differ(tmp_path):
    model = tiny("mixtral")
    kinds = {True: Kind.Q4_1, False: Kind.Q8_0}
    path = ggufs.write(tmp_path / "m.gguf", model, lambda name: kinds["up_exps" in name])
    assert export(path, tmp_path).results["experts.up"] == "int8 requantised"
    assert export(path, tmp_path, "fp32").error(model, TOKENS) < 1e-4


def test_a_split_model_is_found_from_any_of_its_files(tmp_path):
    model = tiny()
    ggufs.write(tmp_path / "m.gguf", model, lambda _: Kind.Q8_0, split_after=8)
    first, second, third = sorted(tmp_path.glob("*.gguf"))
    exported = export(second, tmp_path / "whole")
    assert exported.error(model, TOKENS) < 1e-4
    assert exported.bundle.manifest.source.model == "m"
    third.unlink()
    assert_refused(first, tmp_path, f"{third.name} cannot be read")
    assert_refused(first.rename(tmp_path / "m.gguf"), tmp_path, "8 of its 21 tensors")


@pytest.mark.usefixtures("fresh_home")
def test_load_exports_a_file_once_and_again_when_it_changes(write, monkeypatch, tmp_path):
    path = write(lambda _: Kind.Q4_0)
    text = edgespec.load(path).generate("Hi", max_tokens=8).text
    with monkeypatch.context() as patch:
        patch.setattr(export_cache, "export", lambda *_, **__: pytest.fail("exported again"))
        assert edgespec.load(str(path)).generate("Hi", max_tokens=8).text == text
    write(lambda _: Kind.Q8_0)
    assert open_bundle(path).manifest.weights == "int8"
    # As Ollama names its files.
    assert open_bundle(path.rename(tmp_path / "sha256-1f")).manifest.weights == "int8"


def test_the_command_reports_each_matrix(write, command, tmp_path):
    done = command("export", write(lambda _: Kind.Q4_0), "-o", tmp_path / "b", "--prior-seconds", 0)
    assert "10 matrices: 10 exact, 0 rounded, 0 requantised\n" in done.stdout
    assert "tiny, int4, " in done.stdout


def test_sampling_and_end_tokens(write, tmp_path):
    fields = {"general.sampling.temp": 0.6, "general.sampling.top_k": 20}
    path = write(fields=fields | {"tokenizer.ggml.eot_token_id": 7})
    manifest = export(path, tmp_path).bundle.manifest
    assert (manifest.sampling.temperature, manifest.sampling.top_k) == (0.6, 20)
    assert manifest.end_ids == [0, 2, 7]


def tokenizer_of(path):
    return find_model(str(path)).tokenizer(None)


def test_a_real_vocabulary_gives_the_original_ids(write):
    original = transformers.AutoTokenizer.from_pretrained(SMOL)
    tokens = original.convert_ids_to_tokens(range(len(original)))
    definition = tokenizers.Tokenizer.from_file(hf_hub_download(SMOL, "tokenizer.json"))
    merges = json.loads(definition.to_str())["model"]["merges"]
    fields = {
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": [*tokens, "[PAD1]"],
        "tokenizer.ggml.token_type": [3] * 17 + [1] * (len(tokens) - 17) + [5],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in merges],
        "tokenizer.chat_template": original.chat_template,
    }
    rebuilt, chat = tokenizer_of(write(fields=fields)), [{"role": "user", "content": TEXT}]
    assert rebuilt.size == len(original)
    # transformers' own class drops the file's rule for digits, which shows after two spaces.
    expected = definition.encode(original.apply_chat_template(chat, tokenize=False)).ids
    assert rebuilt.original.apply_chat_template(chat)["input_ids"] == expected


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("gpt-2", ["McKay", "'s", " 12345", "/", "\n", "I", "'", "M"]),
        ("smollm", ["McKay", "'s", " ", *"12345", "/", "\n", "I", "'", "M"]),
        ("llama-bpe", ["McKay", "'s", " ", "123", "45", "/\n", "I", "'M"]),
        ("qwen2", ["McKay", "'s", " ", *"12345", "/\n", "I", "'M"]),
        ("qwen35", ["Mce\u0301\u0301", "'s", " ", *"123", "/\n", "I", "'M"]),
        ("tekken", ["Mc", "Kay", "'s", " ", *"12345", "/\n", "I", "'M"]),
        ("gpt-4o", ["Mc", "Kay's", " ", "123", "45", "/\n", "I'M"]),
    ],
)
def test_rules_that_split_words(name, words, write):
    backend = tokenizer_of(write(fields={"tokenizer.ggml.pre": name})).original.backend_tokenizer
    text = "".join(words)
    assert [text[a:b] for _, (a, b) in backend.pre_tokenizer.pre_tokenize_str(text)] == words


@pytest.mark.parametrize("role", ["padding", "unknown"])
def test_an_ordinary_piece_stays_text_whatever_its_role(role, write):
    original = tokenizers.Tokenizer.from_str(checkpoints._byte_level_definition())
    path = write(fields={f"tokenizer.ggml.{role}_token_id": original.token_to_id("e")})
    rebuilt = tokenizers.Tokenizer.from_str(tokenizer_of(path).definition)
    assert rebuilt.encode(TEXT).ids == original.encode(TEXT).ids
    assert rebuilt.decode(original.encode(TEXT).ids) == TEXT


def test_sentencepiece_gives_the_librarys_ids(write, tmp_path):
    own, fields = ggufs.sentencepiece_vocabulary()
    tokenizer = open_tokenizer(export(write(fields=fields), tmp_path).bundle)
    chooser = random.Random(0)
    for _ in range(100):
        text = TEXT[(start := chooser.randrange(300)) : start + chooser.randrange(1, 200)]
        assert tokenizer.encode(text) == [own.bos_id(), *own.encode(text)]
        assert tokenizer.decode(own.encode(text)) == text
    # As in llama.cpp, the text after a control token starts anew.
    assert tokenizer.encode("a</s>b") == [1, *own.encode("a"), 2, *own.encode("b")]


def test_an_unknown_rule_needs_the_original_tokenizer(write, tmp_path):
    path, beside = write(fields={"tokenizer.ggml.pre": "falcon"}), tmp_path / "tokenizer.json"
    original = tokenizers.Tokenizer.from_str(checkpoints._byte_level_definition())
    assert_refused(path, tmp_path, "tokenizer.ggml.pre to 'falcon'.*tokenizer.json beside")
    original.save(str(beside))
    assert tokenizer_of(path).original.encode(TEXT) == original.encode(TEXT).ids
    original.add_tokens(["of another model"])
    original.save(str(beside))
    assert_refused(path, tmp_path, "falcon")


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"general.architecture": "lfm2moe"}, "architecture to 'lfm2moe'.*only llama, qwen2"),
        ({"general.architecture": "clip"}, "mmproj.*give the language model's file"),
        ({"prism.hadamard.version": 1}, "prism.hadamard.version"),
        ({"general.type": "adapter"}, "an adapter in GGUF"),
        ({"tokenizer.ggml.model": "t5"}, "tokenizer.ggml.model to 't5'"),
        ({"tokenizer.ggml.pre": None}, "tokenizer.ggml.pre to 'default'"),
        ({"tokenizer.ggml.add_eos_token": True}, "add_eos_token"),
        ({"tokenizer.ggml.token_type": [1]}, "damaged .tokenizer.ggml.token_type"),
        ({"tokenizer.ggml.merges": ["no such"]}, "is damaged"),
        ({"llama.final_logit_softcapping": 30.0}, "llama.final_logit_softcapping to 30"),
        ({"llama.attention.causal": False}, "llama.attention.causal"),
        ({"llama.attention.head_count_kv": [2, 1]}, "llama.attention.head_count_kv"),
        ({"llama.attention.head_count": 0}, "tiny.gguf, the header sets num_attention_heads"),
        ({"llama.rope.dimension_count": 8}, "llama.rope.dimension_count"),
        ({"llama.rope.scaling.type": "ntk"}, "scaling.type to 'ntk'"),
        ({"llama.block_count": None}, "has no llama.block_count"),
        ({"llama.block_count": "2"}, "damaged .llama.block_count"),
        ({"llama.block_count": 1}, "tiny.gguf, the checkpoint has a tensor model.layers.1"),
        ({"general.sampling.mirostat": 2}, "tiny.gguf sets mirostat"),
    ],
    ids=str,
)
def test_metadata_is_refused_by_name(fields, pattern, write, tmp_path):
    assert_refused(write(fields=fields), tmp_path, pattern)


@pytest.mark.parametrize(
    ("name", "values", "pattern"),
    [
        ("blk.0.attn_sinks.weight", np.ones(4, np.float32), "tensor blk.0.attn_sinks.weight"),
        ("blk.0.attn_q_norm.weight", np.ones(16, np.float32), "tensor model.layers.0.*q_norm"),
        ("blk.0.attn_q_norm.weight", np.ones(16, np.int32), "q_norm.weight to 'I32'"),
    ],
)
def test_no_tensor_is_ignored(name, values, pattern, write, tmp_path):
    assert_refused(write(extra={name: values}), tmp_path, pattern)


def test_a_file_that_is_cut_anywhere_gets_one_sentence(write, tmp_path):
    path = write(lambda _: Kind.Q4_0)
    header = gguf.GGUFReader(path).data_offset
    lengths = [path.stat().st_size - 40, header, *random.Random(0).sample(range(header), 40), 3, 0]
    for length in sorted(lengths, reverse=True):
        os.truncate(path, length)
        assert_refused(path, tmp_path, "tiny.gguf is truncated; download or copy it again.$")


def test_a_damaged_header_gives_an_error_or_a_model(write, tmp_path, pytestconfig):
    path, chooser = write(lambda _: Kind.Q4_0), random.Random(0)
    whole, fields = path.read_bytes(), gguf.GGUFReader(path)
    starts = [
        field.offset for field in (*fields.fields.values(), *(t.field for t in fields.tensors))
    ]
    for _ in range(pytestconfig.getoption("fuzz_rounds")):
        data = bytearray(whole)
        data[chooser.choice(starts) + chooser.randrange(60)] = chooser.randrange(256)
        (tmp_path / "damaged.gguf").write_bytes(data)
        with contextlib.suppress(edgespec.EdgespecError):
            export(tmp_path / "damaged.gguf", tmp_path)


def test_calibration_data_is_no_model_but_one_made_with_it_is(tmp_path):
    models = ["m-Q4_K_M-imatrix.gguf", "m-imatrix-iq4_nl.gguf"]
    for name in (*models, "m-imatrix.gguf", "seq2seq.imatrix.gguf", "mmproj-Q8_0.gguf"):
        (tmp_path / name).touch()
    assert model_files(Folder(tmp_path)) == models


def test_other_paths_are_explained(write, tmp_path):
    assert_refused(tmp_path / "missing.gguf", tmp_path, "missing.gguf cannot be read .No such file")
    assert_refused(write().parent, tmp_path, "holds GGUF files; name one of them.*tiny.gguf")
    assert_refused(write(), tmp_path, "omit --revision", revision="main")
    (tmp_path / "pointer.gguf").write_text("version https://git-lfs.github.com/spec/v1")
    assert_refused(tmp_path / "pointer.gguf", tmp_path, "not a GGUF file")
