"""GPTQ, the sensitivities, and the budget of bits. Errors are measured on other data."""

import json

import numpy as np
import pytest
import torch

from edgespec.bundle.ops import Linear
from edgespec.bundle.reader import Bundle
from edgespec.bundle.reference import run_graph
from edgespec_export import export_bundle
from edgespec_export.gptq import Samples, round_with_feedback
from edgespec_export.quality import compare
from edgespec_export.quantise import nearest_int4
from edgespec_export.sensitivity import measure_sensitivity
from tests.support import checkpoints, deco
from tests.support.commands import assert_one_sentence
from tests.support.marks import exhaustive_only


def correlated(random, rows, inputs):
    mixing = random.normal(0, 1, (inputs, inputs)) / np.arange(1, inputs + 1)[:, None]
    sizes = random.lognormal(0, 1, inputs)
    return (random.normal(0, 1, (2, rows, inputs)) @ mixing * sizes).astype(np.float32)


@pytest.mark.parametrize(("inputs", "group_size"), [(72, 32), (100, 64), (256, 128)])
@pytest.mark.parametrize("oddity", ["none", "sink", "idle inputs", "huge", "tiny"])
def test_feedback_beats_rounding_to_nearest(inputs, group_size, oddity):
    random = np.random.default_rng(inputs)
    seen, unseen = correlated(random, 4000, inputs)
    weights = torch.tensor(random.normal(0, 0.1, (40, inputs)), dtype=torch.float32)
    nearest = nearest_int4(weights, group_size, torch.tensor(seen**2).mean(0))
    seen *= {"huge": 1e20, "tiny": 1e-20}.get(oddity, 1)
    if oddity == "sink":
        seen[0, 5] = 1e6
    if oddity == "idle inputs":
        seen[:, ::9] = unseen[:, ::9] = 0
    result = round_with_feedback(weights, Samples(seen), group_size)
    errors = [(unseen @ (r.floats() - weights).numpy().T).std() for r in (result, nearest)]
    assert errors[0] < 0.75 * errors[1]
    assert (result.floats() - weights).std() < 0.3 * weights.std()


@pytest.mark.parametrize("rows", [np.zeros((50, 64)), np.ones((1, 64))])
def test_samples_that_say_nothing_do_no_harm(rows):
    weights = torch.randn(40, 64, generator=torch.Generator().manual_seed(0))
    result = round_with_feedback(weights, Samples(rows.astype(np.float32)), 64)
    assert (result.floats() - weights).std() < 0.1


def test_a_matrix_makes_up_for_errors_that_reach_it():
    random = np.random.default_rng(0)
    seen, unseen = correlated(random, 4000, 64)
    weights, drift, leak = (random.normal(0, 0.1, (64, 64)).astype(np.float32) for _ in range(3))
    wanted = (unseen + unseen @ drift) @ weights.T + unseen @ leak

    def error(*errors):
        result = round_with_feedback(torch.tensor(weights), Samples(seen.copy(), *errors), 64)
        return (unseen @ result.floats().numpy().T - wanted).std()

    assert error(seen @ drift, seen @ leak) < 0.85 * error(seen @ drift) < 0.8 * error()


def test_sensitivities_predict_the_divergence_that_noise_causes():
    model = checkpoints.random_model().requires_grad_(False)
    tokens = torch.randint(403, (4, 200), generator=torch.Generator().manual_seed(0))
    names = ["model.layers.0.self_attn.v_proj", "model.layers.1.mlp.down_proj"]
    before = model(tokens).logits.log_softmax(-1)
    for name, known in measure_sensitivity(model, names, tokens.tolist()).items():
        weight = model.get_submodule(name).weight
        noise = 0.002 * torch.randn_like(weight)
        weight += noise
        measured = (before.exp() * (before - model(tokens).logits.log_softmax(-1))).sum()
        weight -= noise
        predicted = known.outputs @ noise.square() @ known.inputs / 2
        assert float(predicted) == pytest.approx(float(measured), rel=0.3)


def test_bits_go_to_the_matrices_that_need_them(tmp_path):
    model = checkpoints.random_model(hidden_size=192, intermediate_size=192)
    with torch.no_grad():
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight *= 1e-4
        model.model.layers[1].mlp.down_proj.weight *= 0.01
    folder = checkpoints.save(tmp_path / "model", model)
    export_bundle(str(folder), tmp_path / "bundle", "int4", bits=5.2)
    operators = Bundle(tmp_path / "bundle").read_graph().operators
    wide = {op.output for op in operators if isinstance(op, Linear) and op.weight.bits == 8}
    assert wide == {"0.gate_up", "0.down"}


@pytest.mark.parametrize("family", ["mixtral", exhaustive_only("deco")])
def test_a_budget_is_kept_and_buys_accuracy(family, command, tmp_path):
    folder = tmp_path / "model"
    if family == "deco":
        deco.save(folder)
    else:
        checkpoints.save(folder, checkpoints.random_model(family))
    found = {}
    for bits in (4, 6.5, 8):
        arguments = ["-o", tmp_path / "b", "--bits", bits, "--prior-seconds", 0, "--no-build"]
        assert command("export", folder, *arguments).returncode == 0
        size = json.loads(command("info", tmp_path / "b", "--json").stdout)["weights_bytes"]
        found[bits] = size, Bundle(tmp_path / "b").manifest.quality.kl_divergence
    least, most, foreseen = (
        json.loads(command("info", folder, "--json", *flags).stdout)["weights_bytes"]
        for flags in (["--weights", "int4"], ["--weights", "int8"], ["--bits", 6.5])
    )
    budget = least + (most - least) * 2.5 / 4
    assert found[4][0] <= least < found[6.5][0] <= budget < found[8][0] == most
    assert least < foreseen <= budget
    assert found[4][1] > found[6.5][1] > found[8][1]


@pytest.mark.parametrize("repeats", [100, exhaustive_only(100_000)])
def test_a_users_text_is_fitted_better(checkpoint, bundles, command, tmp_path, repeats):
    line = "Bay 7: lift pallet 42, then dock.\n"
    files = {"utf-8": line * repeats, "utf-16": line.replace("\n", "\r\n") * repeats}
    for encoding, text in files.items():
        (tmp_path / "text").write_bytes(text.encode(encoding))
        flags = ["--weights", "int4", "--calibration", tmp_path / "text", "--prior-seconds", 0]
        assert command("export", checkpoint, "-o", tmp_path / encoding, *flags).returncode == 0
    assert Bundle(tmp_path / "utf-8").id == Bundle(tmp_path / "utf-16").id

    tokens = checkpoints.encode(line * 5)
    exact, usual, own = (
        run_graph(bundle.read_graph(), bundle.weights, tokens)
        for bundle in map(Bundle, [bundles["fp32"], bundles["int4"], tmp_path / "utf-8"])
    )
    assert compare(exact, own).kl_divergence < 0.6 * compare(exact, usual).kl_divergence


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--bits", 3], "at least 4"),
        (["--bits", "nan"], "at least 4"),
        (["--bits", 5, "--weights", "fp16"], "leave out --weights"),
        (["--calibration", "absent"], "Cannot read"),
        (["--calibration", "empty"], "is empty"),
        (["--calibration", "empty", "--weights", "fp32"], "not calibrated"),
    ],
)
def test_impossible_flags(checkpoint, command, flags, named, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").write_text(" \n")
    assert_one_sentence(command("export", checkpoint, "-o", "bundle", *flags), named)
