"""Exports of Gemma, LFM2 and Qwen3.5 on the GPU backends. Each build checks its logits."""

import pytest

import edgespec
from edgespec.backends.check import CHECK_CONTEXT
from edgespec.tree import MAX_CHUNK_ROWS
from edgespec_export import export_bundle
from tests.export.test_hybrid_families import model_of
from tests.support import checkpoints, sharing, tuning
from tests.support.commands import in_process
from tests.support.drafters import RandomTreeDrafter
from tests.support.marks import exhaustive_only

pytestmark = [pytest.mark.kernels, pytest.mark.usefixtures("fresh_home")]

VARIANTS = ["qwen3.5", "qwen3.5-moe", "gemma-3", "gemma-4-e2b", "gemma-4-26b", "lfm2"]
SAMPLE = [("cuda", "qwen3.5"), ("cuda", "gemma-4-e2b")]
CASES = [(backend, variant) for backend in ("cuda", "tensorrt") for variant in VARIANTS]
NEW_TOKENS = 8


@pytest.fixture
def exported(variant, tmp_path, tmp_path_factory):
    def export(to):
        export_bundle(str(checkpoints.save(tmp_path / "model", model_of(variant))), to, "int8")

    return sharing.made_once(sharing.run_folder(tmp_path_factory) / f"gpu-{variant}", export)


@pytest.mark.parametrize(
    ("builder", "variant"),
    [case if case in SAMPLE else exhaustive_only(*case) for case in CASES],
    indirect=["builder"],
)
def test_a_cached_turn_with_drafts_gives_plain_decodings_tokens(builder, exported):
    first = [{"role": "user", "content": checkpoints.TEXT[:150]}]
    second = [*first, {"role": "assistant", "content": "So."}, {"role": "user", "content": "Why?"}]
    options = {"max_tokens": NEW_TOKENS, "temperature": 1, "seed": 1}
    with edgespec.load(exported, backend=builder.name, context=300, drafter="none") as model:
        plain = model.generate(second, **options)
    drafter = RandomTreeDrafter(plain.token_ids, checkpoints.VOCAB_SIZE)
    with edgespec.load(
        exported, backend=builder.name, context=300, drafter=drafter, tree_size=8
    ) as model:
        model.generate(first, max_tokens=2)
        result = model.generate(second, **options)
    assert (result.backend, result.token_ids) == (builder.name, plain.token_ids)
    assert result.cached_tokens > 50 > plain.cached_tokens
    assert result.steps < plain.steps


@pytest.mark.exhaustive
@pytest.mark.usefixtures("emulator")
@pytest.mark.parametrize("variant", ["qwen3.5", "gemma-4-e2b", "lfm2"])
def test_they_can_be_tuned(exported, monkeypatch):
    wanted = ("hands_over", MAX_CHUNK_ROWS), ("warp_tiles", 8), ("spin_s", 1)
    tuning.script_the_tuner(monkeypatch, *wanted)
    flags = "--backend", "cuda", "--seconds", 0, "--context", CHECK_CONTEXT
    done = in_process("tune", exported, *flags)
    assert done.returncode == 0, done.stderr
    assert "For all: spin_s 0.003" in done.stdout
