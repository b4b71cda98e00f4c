"""`edgespec info`, against the bundles that export writes and the memory that backends take."""

import json
import shutil
import subprocess
import sys

import huggingface_hub
import pytest
import torch
import transformers

from edgespec.backends import select
from edgespec.bundle import reader
from edgespec.device.board import JETSONS
from edgespec.errors import BackendError
from edgespec_export import export_bundle
from tests.support import boards, checkpoints
from tests.support.commands import assert_one_sentence, in_process
from tests.support.targets import REPOSITORY

QWEN3_8B = {
    "vocab_size": checkpoints.VOCAB_SIZE,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
}
SHAPES = ("weights", "sizes", "formats", "weights_bytes", "kv_cache_bytes", "weight_bytes_per_step")


@pytest.fixture
def info(command):
    def ask(*arguments):
        done = command("info", *arguments, "--json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return ask


def without_weights(folder, family="qwen3", **fields):
    transformers.AutoConfig.for_model(family, **(QWEN3_8B | fields)).save_pretrained(folder)
    checkpoints.save_byte_level_tokenizer(folder)
    return folder


def shapes(report):
    return {key: report[key] for key in SHAPES}


@pytest.mark.parametrize("weights", ["int8", "int4", "fp16", "fp32"])
def test_the_config_foretells_the_bundle(info, checkpoint, bundles, weights):
    expected, found = info(checkpoint, "--weights", weights), info(bundles[weights])
    assert shapes(expected) == shapes(found)
    assert expected["bundle"] is None
    # Each tensor starts at a multiple of 64 bytes.
    size = (bundles[weights] / "weights.bin").stat().st_size
    assert 0 <= size - found["weights_bytes"] < 64 * 40
    parts = ("weights_bytes", "kv_cache_bytes", "working_bytes", "process_bytes")
    assert found["memory_bytes"] == sum(found[part] for part in parts)


def test_a_tied_table_counts_once_and_a_padded_vocabulary_is_cut(info, tmp_path):
    model = checkpoints.random_model(tie_word_embeddings=True, vocab_size=512)
    source = checkpoints.save(tmp_path / "source", model)
    export_bundle(str(source), tmp_path / "bundle", "int4")
    report = info(source, "--weights=int4")
    assert shapes(report) == shapes(info(tmp_path / "bundle"))
    assert report["sizes"]["parameters"] == model.num_parameters() - (512 - 403) * 72
    assert {f["format"]: f["matrices"] for f in report["formats"]} == {"int4": 8, "int8": 1}


def test_a_large_model_is_sized_without_weights(info, tmp_path):
    folder = without_weights(tmp_path)
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(folder)
        parameters = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    short, long = (info(folder, "--weights=int4", "--context", n) for n in (2048, 32768))
    assert short["sizes"]["parameters"] == parameters
    assert 4.25 < 8 * short["weights_bytes"] / parameters < 4.5
    assert long["kv_cache_bytes"] == pytest.approx(32768 * 36 * 8 * 128 * 2 * 2, rel=0.03)

    def too_small(report):
        return [row["board"] for row in report["boards"] if not row["fits"]]

    assert too_small(short) == ["orin-nano-4gb"]
    assert too_small(long) == ["orin-nano-4gb", "orin-nano-8gb", "orin-nx-8gb"]
    (orin,) = (row for row in long["boards"] if row["board"] == "agx-orin-64gb")
    for key, read in [
        ("max_tokens_per_s", long["weights_bytes"]),
        ("max_tokens_per_s_at_full_context", long["weights_bytes"] + long["kv_cache_bytes"]),
    ]:
        assert orin[key] == pytest.approx(204.8e9 / read, rel=0.01)


def test_gemma_4s_per_layer_table_takes_no_memory_and_windows_bound_a_step(info, tmp_path):
    fields = {
        **{"hidden_size": 1536, "intermediate_size": 6144, "head_dim": 256},
        **{"num_hidden_layers": 35, "num_attention_heads": 8, "num_key_value_heads": 1},
        **{"num_kv_shared_layers": 20, "use_double_wide_mlp": True, "sliding_window": 512},
        "vocab_size_per_layer_input": checkpoints.VOCAB_SIZE,
        "layer_types": 7 * (4 * ["sliding_attention"] + ["full_attention"]),
    }
    report = info(without_weights(tmp_path, "gemma4_text", **fields), "--context=32768")
    stored = sum(each["bytes"] for each in report["formats"])
    table = checkpoints.VOCAB_SIZE * 35 * 256 * 34 / 32
    # `formats` has only the matrices, and the norms' gains take about a quarter of that table.
    assert 0.5 * table < stored - report["weights_bytes"] < table
    # 12 sliding layers and 3 full ones have a cache.
    assert report["kv_cache_bytes"] == pytest.approx(32768 * (12 * 1024 + 3 * 2048), rel=0.02)
    board = report["boards"][0]
    step = board["bandwidth_bytes_per_s"] / board["max_tokens_per_s_at_full_context"]
    read = 28 * 512 * 1024 + 7 * 32768 * 2048
    assert step - report["weight_bytes_per_step"] == pytest.approx(read, rel=0.02)


def test_a_step_reads_only_the_active_experts(info, tmp_path):
    def report(count):
        fields = {"num_local_experts": count, "num_experts_per_tok": 2, "num_hidden_layers": 2}
        return info(without_weights(tmp_path / str(count), "mixtral", **fields))

    few, many = report(2), report(16)
    assert many["weights_bytes"] > 7 * few["weights_bytes"]
    assert many["weight_bytes_per_step"] == pytest.approx(few["weights_bytes"], rel=0.01)


def test_no_weights_are_downloaded(info, checkpoint, tmp_path, monkeypatch):
    def snapshot(*_, allow_patterns, revision, **__):
        names = (path.name for path in checkpoint.iterdir())
        for name in huggingface_hub.utils.filter_repo_objects(names, allow_patterns=allow_patterns):
            shutil.copy(checkpoint / name, tmp_path / revision)
        return tmp_path / revision

    (tmp_path / "v2").mkdir()
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot)
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda _, name, revision: tmp_path / revision / name
    )
    report = json.loads(in_process("info", "owner/name", "--revision=v2", "--json").stdout)
    assert report["source"] == {"model": "owner/name", "revision": "v2", "family": "llama"}
    assert shapes(report) == shapes(info(checkpoint))
    assert not list(tmp_path.rglob("*.safetensors"))


def test_a_bundle_shows_what_it_holds(command, info, sparse_bundles):
    path = sparse_bundles["granitemoe"]
    manifest, report = json.loads((path / "manifest.json").read_text()), info(path)
    held = report["bundle"]
    assert held["files"] == {
        file.name: file.stat().st_size for file in path.iterdir() if file.name != "manifest.json"
    }
    assert (held["has_chat_template"], held["has_prior"]) == (True, False)
    assert (held["quality"], held["sampling"]) == (manifest["quality"], manifest["sampling"])
    assert [each["format"] for each in report["formats"]] == ["int8", "fp32"]
    text = command("info", path).stdout
    assert " 0 kB" not in text
    for words in ("granitemoe", "int8, groups of 32", "KL divergence", "upper bounds", *JETSONS):
        assert words in text


def test_a_bundle_needs_no_torch_no_build_and_no_checksum_of_its_weights(
    bundle, fresh_home, monkeypatch
):
    script = (
        "import sys; from edgespec.cli.app import run_command; run_command(sys.argv[1:]);"
        "sys.exit('torch' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script, "info", bundle], capture_output=True)
    assert done.returncode == 0, done.stderr
    assert not (fresh_home / "cache").exists()
    hashed, sha256_of = [], reader.sha256_of
    monkeypatch.setattr(reader, "sha256_of", lambda p: hashed.append(p.name) or sha256_of(p))
    assert in_process("info", bundle).returncode == 0
    assert "model.onnx" in hashed
    assert "weights.bin" not in hashed


@pytest.mark.parametrize("path", sorted((REPOSITORY / "tests/data").rglob("model.onnx")))
def test_bundles_of_earlier_releases(command, path):
    assert "Peak memory" in command("info", path.parent).stdout


@pytest.mark.parametrize(
    ("tree", "board"),
    [("agx-orin", "agx-orin-64gb"), ("orin-nano", "orin-nano-8gb"), ("thor", "agx-thor")],
)
def test_the_board_at_hand_is_marked(info, bundle, tree, board, tmp_path, monkeypatch):
    monkeypatch.setenv("EDGESPEC_SYSROOT", str(boards.make_tree(tmp_path, tree)))
    assert [row["board"] for row in info(bundle)["boards"] if row["is_this_machine"]] == [board]


@pytest.mark.parametrize("name", ["orin-nx-16gb", "Jetson Orin NX 16GB", "orin_nx_16gb"])
def test_one_board_by_name(info, bundle, name):
    assert [row["board"] for row in info(bundle, "--board", name)["boards"]] == ["orin-nx-16gb"]


def test_a_gpu_that_cannot_be_used_does_not_stop_it(bundle, monkeypatch):
    def fail(*_):
        raise BackendError("The GPU backends need cuda-bindings; install them.")

    monkeypatch.setattr(select, "has_nvidia_gpu", lambda: True)
    monkeypatch.setattr(select, "_builder", fail)
    done = in_process("info", bundle, "--json")
    assert json.loads(done.stdout)["backend"] == "cpu"
    assert "need cuda-bindings, so" in done.stderr


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--board=xavier"], ["'xavier'", "orin-nano-8gb"]),
        (["--context=701"], ["701", "700"]),
        (["--context=0"], ["context"]),
        (["--weights=int3"], ["'int3'"]),
        (["--weights=int4"], ["is a bundle", "--weights"]),
        (["--revision=main"], ["is a bundle", "--revision"]),
    ],
)
def test_wrong_flags(command, bundle, flags, words):
    done = command("info", bundle, *flags)
    assert_one_sentence(done, *words)
    assert done.returncode == 2


def test_a_missing_or_truncated_bundle(command, bundle, tmp_path):
    assert_one_sentence(command("info", tmp_path / "copy"), "does not exist")
    copy = shutil.copytree(bundle, tmp_path / "copy")
    (copy / "weights.bin").write_bytes(b"short")
    assert_one_sentence(command("info", copy), "weights.bin is damaged")


@pytest.mark.parametrize("fields", [{"model_type": "gpt2"}, {"hidden_act": "gelu"}])
def test_an_unsupported_model_gets_the_message_of_export(command, fields, tmp_path):
    folder = without_weights(tmp_path / "model")
    checkpoints.edit_json(folder / "config.json", **fields)
    done, export = command("info", folder), command("export", folder, "-o", tmp_path / "bundle")
    assert_one_sentence(done, *fields)
    assert done.stderr.splitlines()[-1] == export.stderr.splitlines()[-1]
