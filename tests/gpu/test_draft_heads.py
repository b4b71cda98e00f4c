"""Random heads of every method, decoding on the other backends as they do on `cpu`."""

import contextlib
import shutil

import numpy as np
import pytest

import edgespec
from edgespec import loading
from edgespec.backends.base import KV_BLOCK_TOKENS
from edgespec.backends.cache import builds_folder
from edgespec.drafters.select import drafters_for
from edgespec.load_options import LoadOptions
from edgespec_export import export_bundle
from tests.support import builds, checkpoints, own_heads, sharing
from tests.support.drafters import RandomTreeDrafter
from tests.support.heads import METHODS, random_head
from tests.support.marks import exhaustive_only

pytestmark = [pytest.mark.kernels, pytest.mark.usefixtures("fresh_home")]

PROMPT, NEW_TOKENS = "0123456789" * 12, 16
BACKENDS = ["cuda", "onnxruntime", "tensorrt"]
SAMPLE = [
    ("cuda", "dflash"),
    ("cuda", "cats"),
    ("onnxruntime", "eagle3"),
    ("onnxruntime", "dspark"),
    ("cuda", "assistant"),
    ("onnxruntime", "mtp"),
]
OPTIONS = {
    "eagle3": {"vocabulary": 90, "fc_norm": True, "norm_output": True},
    "dflash": {"num_hidden_layers": 2, "sliding_window": 40}
    | {"layer_types": ["sliding_attention", "full_attention"]},
}


def cases(sample):
    every = [
        (backend, method) for backend in BACKENDS for method in [*METHODS, *own_heads.FAMILIES]
    ]
    chosen = [case if case in sample else exhaustive_only(*case) for case in every]
    return pytest.mark.parametrize(("builder", "method"), chosen, indirect=["builder"])


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A small target, and a head for it, both in one weight format."""
    folder = sharing.run_folder(tmp_path_factory)

    def make(method, weights):
        family = own_heads.FAMILIES.get(method)
        name, fields = (family, {}) if family else ("three-layers", {"num_hidden_layers": 3})
        model = checkpoints.random_model(family or "llama", **fields)
        source = sharing.made_once(folder / name, lambda to: checkpoints.save(to, model))
        target = sharing.made_once(
            folder / f"{name}-{weights}", lambda to: export_bundle(str(source), to, weights)
        )

        def write(to):
            scratch, options = tmp_path_factory.mktemp(method), OPTIONS.get(method, {})
            head = (
                own_heads.random_head(scratch, model, target)
                if family
                else random_head(scratch, method, target, weights=weights, **options)
            )
            shutil.copytree(head, to)

        return target, sharing.made_once(folder / f"{name}-{weights}-{method}", write)

    return make


def answer(target, backend, **options):
    with edgespec.load(target, backend=backend, context=200, **options) as model:
        return answer_of(model, backend)


def answer_of(model, backend):
    result = model.generate(PROMPT, raw=True, max_tokens=NEW_TOKENS, temperature=0)
    assert (result.backend, result.new_tokens) == (backend, NEW_TOKENS)
    assert result.prompt_tokens < KV_BLOCK_TOKENS < result.prompt_tokens + NEW_TOKENS
    return result


class Asker(RandomTreeDrafter):
    """Its trees make the target keep side paths. At each step it asks the head at two depths."""

    reads = ("draft_head",)

    def __init__(self, head, script):
        super().__init__(script, checkpoints.VOCAB_SIZE)
        self.head, self.guesses = head, []

    def draft(self, budget):
        self.guesses += [self.head.guess([-1], [self.root]), self.head.guess([0, 0], [5, 9])]
        if self.head.method == "cats":
            self.guesses.append(self.head.second_opinion([self.root, 5]))
        return super().draft(budget)


@cases(SAMPLE)
def test_a_head_guesses_as_on_the_cpu(builder, method, files):
    target, head = files(method, "fp32")
    plain, guesses = answer(target, "cpu", drafter="none").token_ids, []
    for backend in ("cpu", builder.name):
        options = LoadOptions(backend=backend, context=200, draft_head=head, record=False)
        with contextlib.closing(loading.open_factory(target, options)) as factory:
            asker = Asker(factory.resources.draft_head, plain)
            result = answer_of(factory.model(asker, 8), backend)
        assert result.token_ids == plain
        assert 2 < result.steps < NEW_TOKENS - 1
        guesses.append(asker.guesses)
    for expected, found in zip(*guesses, strict=True):
        np.testing.assert_array_equal(found.ids, expected.ids)
        np.testing.assert_allclose(found.probabilities, expected.probabilities, rtol=2e-4)


@cases([("cuda", "eagle3")])
def test_its_drafters_give_the_tokens_of_plain_decoding(builder, method, files, exhaustive):
    """onnxruntime does not promise this, but nothing here nearly ties."""
    target, head = files(method, "int8")
    plain = answer(target, builder.name, drafter="none").token_ids
    for drafter in drafters_for("dflash" if method == "dspark" else method)[
        : None if exhaustive else 1
    ]:
        result = answer(target, builder.name, draft_head=head, drafter=drafter, tree_size=8)
        assert result.token_ids == plain, drafter


@pytest.mark.usefixtures("unchecked_builds")
@pytest.mark.parametrize("builder", [*BACKENDS[:2], exhaustive_only("tensorrt")], indirect=True)
def test_builds_with_and_without_taps_share_one_copy_of_the_weights(builder, files, monkeypatch):
    target, head = files("eagle3", "int8")

    def load_each_way():
        for options in ({"drafter": "none"}, {"draft_head": head}, {"draft_model": target}):
            edgespec.load(target, backend=builder.name, context=200, tree_size=4, **options).close()

    edgespec.load(target, backend=builder.name, drafter="none", context=200).close()
    before = builds.cached_files()
    load_each_way()
    assert before.items() <= builds.cached_files().items()
    of_target = [path.name for path in builds_folder().glob("*/*") if "-head-" not in path.name]
    assert sum(name.startswith("weights-") for name in of_target) == 1
    assert len(of_target) == (3 if builder.name == "tensorrt" else 2)
    for step in ("write", "pack"):
        monkeypatch.setattr(type(builder), step, lambda *_: pytest.fail("built again"))
    load_each_way()
