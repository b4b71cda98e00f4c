"""What is trained must be what runs: each torch module against its imported head."""

import contextlib
import random

import numpy as np
import pytest
import torch

from edgespec.bundle.reader import Bundle
from edgespec.bundle.target import Target
from edgespec.head_import import import_head
from edgespec.load_options import LoadOptions
from edgespec.opening import open_model
from edgespec.training.states import States, starts_of
from edgespec.training.texts import Text
from edgespec_export import export_bundle
from edgespec_export.training import METHODS, Example, taps_for
from edgespec_export.training.batches import Packer
from edgespec_export.training.cats import _TEACHERS_BEST
from edgespec_export.training.methods import choose_vocabulary, make_head
from edgespec_export.training.optimiser import Optimiser
from edgespec_export.training.saving import save_checkpoint
from tests.support import checkpoints, head_oracles, sharing
from tests.support.marks import exhaustive_only

CPU = torch.device("cpu")
_CHANCE = random.Random(0)
TEXTS = [
    Text("user", "", _CHANCE.choices(range(3, 400), k=length), prompt, False)
    for length, prompt in [(12, 1), (20, 9)]
]
EXAMPLES = [
    Example(t.tokens, t.prompt_tokens, at) for t, at in zip(TEXTS, starts_of(TEXTS), strict=False)
]


@pytest.fixture(scope="module", params=["llama", exhaustive_only("granite")])
def target(request, tmp_path_factory):
    def make(output):
        model = checkpoints.random_model(request.param, num_hidden_layers=8)
        export_bundle(str(checkpoints.save(tmp_path_factory.mktemp("deep"), model)), output, "fp32")

    path = sharing.run_folder(tmp_path_factory) / f"trainee-{request.param}"
    return Target(Bundle(sharing.made_once(path, make)))


def random_head(method, target, folder):
    """With a batch. Its norms, scales and vocabulary are all unlike the defaults."""
    taps, states = taps_for(method, target), States(folder, target.hidden_size)
    with contextlib.closing(open_model(target.bundle.path, LoadOptions(), taps).backend) as backend:
        list(states.extend(backend, taps, TEXTS))
    torch.manual_seed(0)
    head = make_head(method, target, sorted(random.Random(0).sample(range(403), 150)), CPU).eval()
    stored = {tap: states.read(tap) for tap in taps}
    batch = Packer(stored, head.taps(target.layers), head.shift, CPU).pack(EXAMPLES)
    with torch.no_grad():
        head.adapt(batch)
        for parameter in head.parameters():
            parameter += (0.2 if parameter.ndim == 1 else 0.05) * torch.randn_like(parameter)
    return head, batch


@pytest.mark.parametrize("method", METHODS)
def test_the_imported_head_guesses_as_the_trained_one(method, target, tmp_path):
    assert_guesses_as_trained(method, target, tmp_path)


@pytest.mark.parametrize(
    ("family", "method"),
    [
        ("gemma4_text", "eagle3"),
        exhaustive_only("qwen3_5_text", "eagle3"),
        exhaustive_only("lfm2", "eagle"),
        exhaustive_only("gemma3_text", "cats"),
        exhaustive_only("gemma4_unified_text", "cats"),
        exhaustive_only("gemma4_unified_text", "kangaroo"),
    ],
)
def test_heads_for_hybrid_families(family, method, tmp_path):
    model = checkpoints.random_model(family)
    export_bundle(str(checkpoints.save(tmp_path / "model", model)), tmp_path / "bundle", "fp32")
    head, batch = assert_guesses_as_trained(method, Target(Bundle(tmp_path / "bundle")), tmp_path)
    with torch.no_grad():
        logits = model(torch.tensor([TEXTS[0].tokens])).logits[0, 1:, head.frozen.vocabulary]
        taught = head.teacher(batch)[: len(TEXTS[0].answer)]
    logits = logits[: len(taught)]
    if method == "cats":
        # It learns only the best. The stored states are rounded, so near ties may fall either way.
        best, logits = logits.topk(_TEACHERS_BEST).values, logits.where(taught > 0, -torch.inf)
        torch.testing.assert_close(logits.topk(_TEACHERS_BEST).values, best, rtol=0, atol=0.1)
    torch.testing.assert_close(taught, logits.softmax(-1), rtol=0.1, atol=0)


def assert_guesses_as_trained(method, target, tmp_path):
    head, batch = random_head(method, target, tmp_path)
    save_checkpoint(tmp_path / "checkpoint", head)
    import_head(str(tmp_path / "checkpoint"), target.bundle.path, tmp_path / "head", trusted=True)
    tokens, root = TEXTS[1].tokens, 13
    row = len(TEXTS[0].answer) + root - TEXTS[1].prompt_tokens

    model = open_model(target.bundle.path, LoadOptions(draft_head=tmp_path / "head"))
    with contextlib.ExitStack() as closing, torch.no_grad():
        closing.callback(model.backend.close)
        imported = model.open_head(closing)
        model.backend.prefill(tokens[:root], root, None, imported.place(root))
        model.backend.keep(range(root))
        imported.commit(range(root), tokens[1 : root + 1])
        for guess in head(batch):
            token = tokens[root + guess.depth]
            if guess.name == "verifier":
                found = imported.second_opinion([token])
            else:
                found = imported.guess([guess.depth - 1], [token])
            expected = torch.zeros(target.vocab_size)
            expected[head.frozen.vocabulary] = head.logits(guess.states[row + guess.depth]).softmax(
                0
            )
            # The states that training reads are rounded to bfloat16.
            close = pytest.approx(found.probabilities[0], rel=0.05)
            assert expected[found.ids[0].tolist()].numpy() == close, guess.name
            assert expected.topk(8).values.numpy() == close, guess.name
    return head, batch


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.exhaustive
def test_speculators_reads_an_eagle3_checkpoint_as_it_was_trained(target, tmp_path):
    head, batch = random_head("eagle3", target, tmp_path)
    save_checkpoint(tmp_path / "checkpoint", head)
    package = head_oracles.library("speculators")
    package.SpeculatorModelConfig.from_pretrained(tmp_path / "checkpoint")
    model = checkpoints.random_model(target.bundle.manifest.source.family, num_hidden_layers=8)
    oracle = head_oracles.speculators_model(tmp_path / "checkpoint", model)
    tokens, root = TEXTS[1].tokens, 13
    row = len(TEXTS[0].answer) + root - TEXTS[1].prompt_tokens
    with torch.no_grad():
        for guess in head(batch):
            drafted = tokens[root + 1 : root + 1 + guess.depth]
            expected = head_oracles.speculators_eagle3(oracle, model)(tokens[: root + 1], drafted)
            found = head.logits(guess.states[row + guess.depth])
            torch.testing.assert_close(found, expected - expected.mean(), rtol=0, atol=0.02)


@pytest.mark.parametrize("method", ["eagle3", "medusa", "kangaroo", "cats"])
def test_the_gradient_is_that_of_the_cross_entropy(method, target, tmp_path):
    head, batch = random_head(method, target, tmp_path)
    rows = torch.from_numpy(target.head_weights() * target.scales.logits)[head.frozen.vocabulary]
    stream = batch.teacher
    final = stream / (stream.square().mean(1, keepdim=True) + target.epsilon).sqrt()
    logits = final * torch.from_numpy(target.final_gain()) @ rows.T
    if method == "cats":
        logits[logits < logits.topk(20).values[:, -1:]] = -torch.inf
    loss = 0
    for guess in head(batch):
        losses = torch.nn.functional.cross_entropy(
            guess.states @ rows.T, logits.softmax(1), reduction="none"
        )
        loss += 0.8**guess.depth * (losses * (batch.offsets >= guess.depth)).mean()
    trained = [parameter for parameter in head.parameters() if parameter.requires_grad]
    outputs, gradients = zip(*head.pulls(batch), strict=True)
    found, expected = (
        torch.autograd.grad(outputs, trained, gradients),
        torch.autograd.grad(loss, trained),
    )
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5)


def test_the_vocabulary_is_the_commonest_tokens_and_the_end(target, monkeypatch):
    monkeypatch.setattr("edgespec_export.training.methods._VOCABULARY", {False: 3})
    once, repeated = Example([9] * 9 + [50, 50, 7, 7, 7], 9, 0), Example([9, 30], 1, 14)
    assert choose_vocabulary(target, [once, *[repeated] * 5], on_gpu=False) == [2, 7, 50]


@pytest.mark.parametrize("shape", [(20, 50), (50, 20)])
def test_the_update_of_a_matrix_is_its_gradient_made_orthogonal(shape):
    torch.manual_seed(0)
    matrix, vector = torch.zeros(shape, requires_grad=True), torch.zeros(3, requires_grad=True)
    gradient = torch.randn(shape) * torch.logspace(0, -1, shape[1])
    matrix.grad, vector.grad = gradient.clone(), torch.ones(3)
    optimiser = Optimiser([matrix, vector], 1.0, torch.float32)
    assert optimiser.step(0.2)
    u, _, v = np.linalg.svd(gradient.numpy(), full_matrices=False)
    along = np.diag(u.T @ -matrix.detach().numpy() @ v.T) / (0.2 * 50**0.5)
    assert 0.6 < along.min() < along.max() < 1.25
    before = matrix.detach().clone()
    matrix.grad, vector.grad = gradient, torch.full((3,), torch.nan)
    assert not optimiser.step(0.2)
    assert torch.equal(matrix, before)
