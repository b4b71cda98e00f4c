"""SmolLM2-135M-Instruct at int4, with the default drafter, on both GPU backends."""

import contextlib
import json

import jsonschema
import pytest

import edgespec
from edgespec.backends.cache import builds_folder, open_backend
from edgespec.backends.cuda import compiler, driver, tuning_file
from edgespec.backends.cuda.build import CudaBuilder
from edgespec.backends.cuda.layout import Layout
from edgespec.backends.cuda.memory import kernels_of
from edgespec.backends.cuda.packing import plan_of
from edgespec.backends.cuda.tuning import StepTuning, Tuning
from edgespec.bundle.reader import Bundle
from edgespec.sampling import GREEDY
from edgespec.tree import Tree
from edgespec_export import export_bundle
from tests.conftest import SMOL
from tests.support import sharing

pytestmark = [pytest.mark.exhaustive, pytest.mark.tensorrt_plugins]

PROMPT = "Repeat this twice: The robot opens the red door."
SCHEMA = {
    "type": "object",
    "properties": {"door": {"enum": ["red", "blue"]}},
    "required": ["door"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def smol_int4(tmp_path_factory):
    path = sharing.run_folder(tmp_path_factory) / "smol-int4"
    return sharing.made_once(path, lambda output: export_bundle(SMOL, output, "int4"))


def store_a_tuning(bundle):
    """A search would take the emulator hours."""
    gpu, plan = driver.find_gpu(), plan_of(bundle.read_graph())
    tuning = Tuning.default(gpu, has_experts=False)
    tuning = tuning.with_step(8, StepTuning(stages=3, warp_tiles=2, attention_blocks=4))
    tuning = tuning.with_step(48, StepTuning(stages=2, warp_tiles=2, hands_over=False))
    cubins = compiler.compile_kernels(kernels_of(plan, gpu, [tuning]), gpu.architecture)
    tuning_file.write(builds_folder(bundle.id), gpu, plan, tuning, cubins)


def answers(bundle, **options):
    requests = [{"temperature": 0}, {"temperature": 0.7, "seed": 1, "schema": SCHEMA}]
    with edgespec.load(bundle, context=128, **options) as model:
        return [model.generate(PROMPT, max_tokens=16, **request) for request in requests]


@pytest.mark.usefixtures("interpreted_engines", "fresh_home")
def test_tuned_speculation_gives_the_tokens_of_plain_decoding(smol_int4, caplog):
    plain = answers(smol_int4, backend="cuda", drafter="none")
    assert "The robot opens the red door" in plain[0].text
    jsonschema.validate(json.loads(plain[1].text), SCHEMA)

    store_a_tuning(Bundle(smol_int4))
    for backend in ("tensorrt", "cuda"):
        # `auto` would size its trees by the emulator's times, which mean nothing.
        tuned = answers(smol_int4, backend=backend, tree_size=8)
        assert [answer.token_ids for answer in tuned] == [answer.token_ids for answer in plain]
        assert {(answer.backend, answer.drafter) for answer in tuned} == {
            (backend, "racer-adaptive")
        }
        assert tuned[0].steps < plain[0].steps
    assert "defaults are used" not in caplog.text


@pytest.mark.usefixtures("cuda")
def test_the_coarse_head_chooses_as_the_full_one(smol_int4, emulator, record_property):
    bundle = Bundle(smol_int4)
    with contextlib.closing(open_backend(CudaBuilder(1), bundle, context=128)) as backend:
        tree, head = (
            Tree.chain(bundle.manifest.known_answer.prompt[:64]),
            backend.plan.operators[-1],
        )
        full, coarse = backend.verify(tree), backend.verify(tree, GREEDY)
        assert coarse.ids[:, 0].tolist() == full.ids[:, 0].tolist()

        backend.append(tree.tokens[:-1])
        start = emulator["watched_start"] = backend.memory.weights + head.weight.offset
        emulator["watched_end"] = start + head.weight.bytes
        with emulator.counting() as counts:
            backend.verify(Tree.chain(tree.tokens[-1:]), GREEDY)
    in_full = Layout.of(head.weight).tiles * Layout.of(head.weight).tile_bytes
    record_property("share_of_the_head", counts["watched_bytes"] / in_full)
    assert counts["watched_bytes"] <= 0.56 * in_full
