"""The onnxruntime backend, on the CPU provider, against the reference and against transformers."""

import dataclasses
import logging
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
import transformers

import edgespec
from edgespec.backends.build_files import BuildFiles
from edgespec.backends.onnxruntime import provider
from edgespec.backends.onnxruntime.build import OnnxRuntimeBuilder
from edgespec.backends.onnxruntime.layout import PIECE_WEIGHTS
from edgespec.bundle.ops import Embed
from edgespec.bundle.tensors import Matrix
from edgespec.device import host
from edgespec.errors import BackendError, ResourceError
from edgespec.sampling import Sampling
from edgespec.selftest.compare import compare
from edgespec.tree import TOP_K, Tree
from tests.conftest import SMOL
from tests.support.graphs import (
    FORMATS,
    VOCAB_SIZE,
    RandomModel,
    all_logits,
    random_tokens,
    random_tree,
    relative_error,
)

FLOAT32_ERROR = 2e-5
# An fp16 cache can round a value the other way than the reference does.
FP16_CACHE_ERROR = 1e-3
NOTHING_PENALISED = np.empty(0, np.int32)


@pytest.fixture(autouse=True)
def _cpu_provider(monkeypatch):
    monkeypatch.setenv("EDGESPEC_ORT_PROVIDER", "cpu")


def write_build(model):
    folder = model.weights.path.with_name("build")
    folder.mkdir()
    OnnxRuntimeBuilder(1).pack(model.graph, model.weights, folder)
    return BuildFiles.of(folder)


def backend_of(model, context=700):
    return OnnxRuntimeBuilder(1).open(write_build(model), context)


def worst_error(model, context_length=0, rows=(1, 7, 64)):
    return compare(backend_of(model), model, rows, context_length).worst


def float_matrix(model, rows):
    padded = np.pad(rows.astype(np.float32), [(0, 0), (0, -rows.shape[1] % 32)])
    return Matrix(32, 32, rows.shape[1], model.tensor(padded))


def in_new_process(script, *arguments):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()


@pytest.fixture
def model(tmp_path):
    return RandomModel(tmp_path, 32).add_attention(qk_norm=True).add_mlp().add_attention().finish()


@pytest.mark.parametrize(("bits", "group_size"), FORMATS)
def test_embed_linear_and_head(bits, group_size, tmp_path):
    assert worst_error(RandomModel(tmp_path, bits, group_size).add_mlp().finish()) < FLOAT32_ERROR


@pytest.mark.parametrize("bits", [4, 8, 16])
def test_a_matrix_of_several_pieces(bits, tmp_path):
    model = RandomModel(tmp_path, bits, hidden=1000).add_mlp(inner=PIECE_WEIGHTS // 1000 + 7)
    assert worst_error(model.finish(), rows=[3]) < FLOAT32_ERROR


@pytest.mark.parametrize("bits", [4, 8, 16, 32])
def test_a_tied_table_is_stored_once_and_in_its_own_format(bits, tmp_path):
    model = RandomModel(tmp_path, bits, hidden=600)
    assert worst_error(model.finish(head=model.operators[0].weight), rows=[5]) < FLOAT32_ERROR
    assert (tmp_path / "build/data.bin").stat().st_size == model.weights.path.stat().st_size


def test_weights_stay_quantised_in_memory(tmp_path):
    model = RandomModel(tmp_path, 4, hidden=1024).add_mlp(inner=1024)
    # Each use of the same matrices is expanded apart: 40 of them are 480 MB as float32.
    expand, contract = model.operators[1:]
    for layer in range(39):
        stream, inner = model.operators[-1].output, f"inner{layer}"
        model.operators += [
            dataclasses.replace(expand, input=stream, output=inner),
            dataclasses.replace(contract, input=inner, output=f"out{layer}", residual=stream),
        ]
    script = """if True:
        import pathlib, sys
        from edgespec.backends.build_files import BuildFiles
        from edgespec.backends.onnxruntime.build import OnnxRuntimeBuilder
        def peak():
            print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
        builder = OnnxRuntimeBuilder(1)
        peak()
        builder.open(BuildFiles.of(pathlib.Path(sys.argv[1])), 8).prefill([1, 2], 0)
        peak()
    """
    write_build(model.finish())
    before, after = map(int, in_new_process(script, tmp_path / "build"))
    assert after - before < 120 * 1024


@pytest.mark.parametrize(("bits", "limit"), [(4, FP16_CACHE_ERROR), (32, FLOAT32_ERROR)])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "qk_norm", "context"),
    [(1, 1, 2, False, 0), (6, 2, 20, True, 100), (7, 1, 64, False, 127), (3, 3, 256, True, 270)],
)
def test_tree_attention(bits, limit, heads, kv_heads, head_dim, qk_norm, context, tmp_path):
    model = RandomModel(tmp_path, bits).add_attention(heads, kv_heads, head_dim, qk_norm)
    assert worst_error(model.finish(), context) < limit


@pytest.mark.parametrize("spread", [1, 12_000, 1e15])
def test_the_cache_rounds_as_the_reference_does_within_and_beyond_fp16(spread, tmp_path):
    model = RandomModel(tmp_path, 32).add_attention(qk_norm=True, spread=spread).finish()
    trees = [Tree.chain([token, 5]) for token in range(21)]
    unrounded = [model.reference([], tree) for tree in trees]
    model.graph = dataclasses.replace(model.graph, cache_bits=16)
    backend = backend_of(model)
    logits = [all_logits(backend, tree) for tree in trees]
    errors = [relative_error(x, model.reference([], t)) for x, t in zip(logits, trees, strict=True)]
    assert np.max(errors) < FP16_CACHE_ERROR
    assert np.median(errors) < FLOAT32_ERROR < min(map(relative_error, logits, unrounded))


@pytest.mark.parametrize(("bits", "limit"), [(8, FP16_CACHE_ERROR), (32, FLOAT32_ERROR)])
def test_side_paths_and_rewinding(bits, limit, tmp_path):
    model = RandomModel(tmp_path, bits).add_attention(qk_norm=True, spread=12_000)
    model.add_mlp().add_attention(heads=3, kv_heads=3, head_dim=8).finish()
    backend, random, context = backend_of(model), np.random.default_rng(2), []
    for step in range(12):
        tree = random_tree(random, int(random.integers(8, 65)))
        assert relative_error(all_logits(backend, tree), model.reference(context, tree)) < limit
        path = tree.path_to(len(tree) - 1)
        backend.keep(path)
        context += [tree.tokens[row] for row in path]
        if step % 4 == 3:
            del context[-3:]
            backend.rewind(len(context))


@pytest.mark.parametrize(
    ("rows", "first"), [(1, 0), (129, 0), (300, 30), (300, 200), (300, 299), (512, 512)]
)
def test_prefill_predicts_the_softmax_top_k(model, rows, first):
    backend, tokens = backend_of(model), random_tokens(np.random.default_rng(0), rows)
    expected = model.reference([], Tree.chain([*tokens, 1])).astype(np.float64)
    predictions = backend.prefill(tokens, first)

    shares = np.exp(expected[first:rows]) / np.exp(expected[first:rows]).sum(1, keepdims=True)
    best = np.argsort(-shares)[:, :TOP_K]
    assert (predictions.ids.shape, predictions.ids.dtype) == (best.shape, np.int32)
    assert predictions.ids.tolist() == best.tolist()
    top_shares = np.take_along_axis(shares, best, 1)
    np.testing.assert_allclose(predictions.probabilities, top_shares, rtol=FLOAT32_ERROR)
    with_logits = range(max(first, rows - 16), rows)
    for row in with_logits:
        assert relative_error(backend.logits(row), expected[row]) < FLOAT32_ERROR
    with pytest.raises(ValueError, match="no logits"):
        backend.logits(with_logits.start - 1)
    backend.keep(range(rows))
    assert relative_error(all_logits(backend, Tree.chain([1])), expected[rows:]) < FLOAT32_ERROR


def test_ties_go_to_the_lowest_id(tmp_path):
    model = RandomModel(tmp_path, 32)
    backend = backend_of(model.finish(float_matrix(model, np.zeros((VOCAB_SIZE, 45)))))
    assert backend.verify(Tree.chain([5])).ids[0].tolist() == list(range(TOP_K))


@pytest.mark.parametrize("weight", [np.nan, np.inf, -np.inf])
def test_one_logit_that_is_not_finite_is_an_error_only_when_choosing(weight, tmp_path):
    model, rows = RandomModel(tmp_path, 32), np.ones((VOCAB_SIZE, 45))
    rows[40, 3] = weight
    backend = backend_of(model.finish(float_matrix(model, rows)))
    predictions = backend.verify(Tree.chain([5]))
    assert np.isnan(predictions.probabilities).all()
    assert set(predictions.ids[0]) <= set(range(VOCAB_SIZE))
    with pytest.raises(BackendError, match="NaN or infinite"):
        backend.choose(0, Sampling(temperature=0), 1, NOTHING_PENALISED)


@pytest.mark.parametrize("bits", [16, 32])
def test_a_nan_in_a_draft_reaches_only_its_descendants(bits, tmp_path):
    model = RandomModel(tmp_path, bits)
    table = model.random.normal(size=(VOCAB_SIZE, 45))
    table[9] = np.nan
    model.operators[0] = Embed("x0", float_matrix(model, table))
    backend = backend_of(model.add_attention().finish())
    predictions = backend.verify(Tree([1, 9, 2, 3], [-1, 0, 0, 1]))
    assert np.isnan(predictions.probabilities[:, 0]).tolist() == [False, True, False, True]
    expected = model.reference([], Tree.chain([1, 2, 4])).argmax(axis=1)
    assert backend.choose(2, Sampling(temperature=0), 2, NOTHING_PENALISED) == expected[1]
    backend.keep([0, 2])
    assert backend.verify(Tree.chain([4])).ids[0, 0] == expected[2]


def test_the_models_hold_only_valid_stock_operators(tmp_path):
    files = write_build(RandomModel(tmp_path, 4).add_attention().add_mlp().finish())
    for name in ("pass.onnx", "move.onnx"):
        onnx.checker.check_model(files.path(name), full_check=True)
        assert {node.domain for node in onnx.load(files.path(name)).graph.node} == {""}


def test_impossible_arguments(model):
    backend = backend_of(model, context=10)
    for tree, reason in [
        (Tree([], []), "1 to 64 rows"),
        (Tree.chain([0] * 65), "1 to 64 rows"),
        (Tree.chain([VOCAB_SIZE]), "outside the vocabulary"),
        (Tree.chain([-1]), "outside the vocabulary"),
        (Tree.chain([2**64 + 1]), "outside the vocabulary"),
        (Tree([0, 0], [-1]), "one parent"),
        (Tree([0, 0], [-1, 1]), "parents come before"),
        (Tree([0, 0], [-1, -1]), "one root"),
        (Tree([0], [0]), "one root"),
        (Tree.chain([0] * 11), "beyond the context"),
    ]:
        with pytest.raises(ValueError, match=reason):
            backend.verify(tree)
    for rows, first, reason in [(513, 0, "1 to 512"), (2, 3, "missing row"), (2, -1, "missing")]:
        with pytest.raises(ValueError, match=reason):
            backend.prefill([0] * rows, first)
    backend.verify(Tree([1, 2, 3], [-1, 0, 0]))
    for path in ([1], [0, 1, 2], [0, 3], [0, -1]):
        with pytest.raises(ValueError, match="not one of the last step"):
            backend.keep(path)
    with pytest.raises(ValueError, match="no logits"):
        backend.logits(3)
    with pytest.raises(ValueError, match="greater length"):
        backend.rewind(1)
    backend.keep([0])
    with pytest.raises(ValueError, match="not one of the last step"):
        backend.keep([0])


def test_a_wide_tree_fits_at_the_end_of_the_context(model):
    backend, wide = backend_of(model, context=128), Tree(list(range(64)), [-1] + [0] * 63)
    backend.append([1] * 126)
    expected = model.reference([1] * 126, wide)
    assert relative_error(all_logits(backend, wide), expected) < FLOAT32_ERROR


def test_use_after_close(model):
    backend = backend_of(model)
    backend.verify(Tree.chain([1]))
    backend.close()
    for use in (
        lambda: backend.verify(Tree.chain([1])),
        lambda: backend.choose(0, Sampling(temperature=1), 1, NOTHING_PENALISED),
        lambda: backend.logits(0),
        lambda: backend.keep([0]),
        lambda: backend.rewind(0),
    ):
        with pytest.raises(BackendError, match="closed"):
            use()


def assert_greedy_text_equals_transformers(checkpoint, bundle, prompt, tokens):
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    original = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
    )
    output = original.generate(**inputs, max_new_tokens=tokens, do_sample=False)
    expected = output[0, inputs["input_ids"].shape[1] :].tolist()
    # RACER has something to retrieve the second time, however random the text.
    for drafter, answers in (("none", 1), ("racer", 2)):
        with edgespec.load(bundle, backend="onnxruntime", drafter=drafter, tree_size=8) as model:
            for _ in range(answers):
                result = model.generate(prompt, max_tokens=tokens, temperature=0)
                assert result.token_ids == expected
                assert result.text == tokenizer.decode(expected, skip_special_tokens=True)
    assert result.backend == "onnxruntime"
    assert result.mean_accepted > 1.5


def test_greedy_text_equals_transformers(checkpoint, bundles):
    prompt = "The robot carries the box to the door. " * 8
    assert_greedy_text_equals_transformers(checkpoint, bundles["fp32"], prompt, 60)


@pytest.mark.exhaustive
def test_greedy_text_equals_transformers_on_a_real_model(smol_fp32):
    assert_greedy_text_equals_transformers(SMOL, smol_fp32, "Explain what a servo motor does.", 16)


def test_seeded_sampling_equals_the_cpu_backend(bundles):
    options = {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.2, "seed": 5}
    ours, theirs = (
        edgespec.load(bundles["fp32"], backend=backend, tree_size=8)
        .generate("The robot", max_tokens=40, **options)
        .token_ids
        for backend in ("cpu", "onnxruntime")
    )
    assert ours == theirs


@pytest.mark.parametrize("weights", ["int8", "int4", "fp16"])
@pytest.mark.usefixtures("fresh_home")
def test_a_build_passes_its_check(bundles, weights, caplog):
    with caplog.at_level(logging.INFO, "edgespec"):
        edgespec.load(bundles[weights], backend="onnxruntime", drafter="none").close()
    assert "Built and checked" in caplog.text


@pytest.mark.parametrize(("drafter", "warnings"), [(None, 0), ("none", 0), ("pld", 1)])
def test_it_says_that_it_is_not_exact_only_if_something_drafts(bundle, drafter, warnings, caplog):
    edgespec.load(bundle, backend="onnxruntime", drafter=drafter).close()
    assert caplog.text.count("does not promise bit-identical rows") == warnings


@pytest.mark.parametrize("name", ["data.bin", "pass.onnx", "move.onnx", "description.json"])
def test_a_damaged_build_is_rebuilt(bundle, name, fresh_home, caplog):
    edgespec.load(bundle, backend="onnxruntime", drafter="none").close()
    (path,) = fresh_home.glob(f"cache/edgespec/builds/*/weights-onnxruntime/{name}")
    sound = path.read_bytes()
    path.write_bytes(sound[:-1] + bytes([sound[-1] ^ 1]))
    edgespec.load(bundle, backend="onnxruntime", drafter="none").close()
    assert "damaged; rebuilding" in caplog.text
    assert path.read_bytes() == sound


def test_a_cached_build_runs_without_onnx_and_without_telemetry(bundle, monkeypatch):
    edgespec.load(bundle, backend="onnxruntime", drafter="none").close()
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    script = """if True:
        import os, sys, edgespec
        sys.modules["onnx"] = None
        model = edgespec.load(sys.argv[1], backend="onnxruntime", drafter="none")
        print(model.generate("Hi", max_tokens=3).new_tokens, os.environ["ORT_DISABLE_TELEMETRY"])
    """
    assert in_new_process(script, bundle) == ["3", "1"]


def test_memory_is_checked_before_building_and_before_opening(model, monkeypatch):
    builder, files = OnnxRuntimeBuilder(1), write_build(model)
    monkeypatch.setattr(host, "available_memory", lambda: 1 << 30)
    builder.open(files, 4096).close()
    with pytest.raises(ResourceError, match="context of 1000000 tokens need"):
        builder.open(files, 10**6)
    with pytest.raises(ResourceError, match="lower --context"):
        builder.require_memory(model.graph, 1 << 30, 16)


def test_a_failed_allocation_is_explained(model, monkeypatch):
    monkeypatch.setattr(host, "available_memory", lambda: 1 << 80)
    with pytest.raises(ResourceError, match="ran out of memory; lower --context"):
        backend_of(model, context=1 << 48)


def test_a_model_that_the_library_refuses_is_explained(model):
    folder = write_build(model).path("pass.onnx").parent
    (folder / "pass.onnx").write_text("no model")
    with pytest.raises(BackendError, match=r"failed on its CPUExecutionProvider \(.+\); try"):
        OnnxRuntimeBuilder(1).open(BuildFiles.of(folder), 16)


def test_a_missing_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(BackendError, match=r"not installed; run `pip install '\.\[onnxruntime\]'`"):
        OnnxRuntimeBuilder(1)


@pytest.fixture
def offer(monkeypatch):
    """Sets the providers that the library claims to have."""
    OnnxRuntimeBuilder(1)
    library = sys.modules["onnxruntime"]
    if "CUDAExecutionProvider" in library.get_available_providers():
        pytest.skip("needs an onnxruntime that cannot start CUDA")
    return lambda *names: monkeypatch.setattr(library, "get_available_providers", lambda: names)


@pytest.mark.parametrize(
    ("asked", "message"),
    [("cuda", "no CUDA provider; install onnxruntime-gpu"), ("rocm", "choose from cpu, cuda")],
)
def test_an_impossible_provider(asked, message, offer, monkeypatch):
    offer("CPUExecutionProvider")
    monkeypatch.setenv("EDGESPEC_ORT_PROVIDER", asked)
    with pytest.raises(BackendError, match=message):
        OnnxRuntimeBuilder(1)


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_the_librarys_fall_back_to_the_cpu_is_an_error(model, offer, monkeypatch, capsys):
    files = write_build(model)
    offer("CUDAExecutionProvider", "CPUExecutionProvider")
    assert OnnxRuntimeBuilder(1).open(files, 16).isa == "CPUExecutionProvider"
    monkeypatch.delenv("EDGESPEC_ORT_PROVIDER")
    with pytest.raises(
        BackendError, match=r"start its CUDA provider; .* EDGESPEC_ORT_PROVIDER=cpu"
    ):
        OnnxRuntimeBuilder(1).open(files, 16)
    assert not capsys.readouterr().out


@pytest.mark.parametrize(
    ("has_gpu", "asked", "warned"), [(True, "", True), (True, "cpu", False), (False, "", False)]
)
def test_a_gpu_is_never_left_unused_silently(has_gpu, asked, warned, offer, monkeypatch, caplog):
    offer("CPUExecutionProvider")
    monkeypatch.setattr(provider, "has_nvidia_gpu", lambda: has_gpu)
    monkeypatch.setenv("EDGESPEC_ORT_PROVIDER", asked)
    with caplog.at_level(logging.WARNING, "edgespec"):
        assert OnnxRuntimeBuilder(1).target == "onnxruntime-cpu"
    assert ("install onnxruntime-gpu" in caplog.text) == warned


def test_it_drafts_only_when_asked(bundle):
    for options, drafter in [({}, "none"), ({"drafter": "racer", "tree_size": 4}, "racer")]:
        with edgespec.load(bundle, backend="onnxruntime", **options) as model:
            assert model.drafter == drafter
