"""What SparseExperts must pass on every backend. `open_model(model, dense)` gives a backend."""

import dataclasses
import json
from pathlib import Path

import numpy as np

import edgespec
from edgespec.bundle import reference
from edgespec.bundle.graph import Graph
from edgespec.bundle.ops import Embed, Head, Linear, SparseExperts
from edgespec.bundle.ops.sparse_experts import route
from edgespec.bundle.tensors import USUAL_GROUP_SIZES
from edgespec.selftest.random_model import ExpertShape
from edgespec.tree import Tree
from tests.support.graphs import RandomModel, all_logits, random_tokens, random_tree

LAYER_VECTOR = json.loads((Path(__file__).parents[1] / "data/deco_layer_vector.json").read_text())

# No count or width fills a panel, a tile or a chunk.
KINDS = {
    "deco": (ExpertShape(11, 20, shared_width=9), {}),
    "v1": (ExpertShape(35, 7), {"normalise_gates": True, "activation_norm": None}),
    "top-k": (ExpertShape(5, 70, top_k=2), {}),
    "top-k of all shares": (ExpertShape(34, 9, top_k=3), {"normalise_gates": False}),
    "wide and bare": (ExpertShape(2, 300, top_k=1), {"norm": None, "residual": None}),
}


def one_layer(folder, bits, kind, share=0.2, hidden=45):
    shape, changes = KINDS[kind]
    model = RandomModel(folder, bits, USUAL_GROUP_SIZES[bits], hidden).add_shared_direction()
    model.add_experts(shape, share)
    model.operators[-1] = dataclasses.replace(model.operators[-1], **changes)
    return model.finish()


def with_attention(folder, bits):
    model = RandomModel(folder, bits, USUAL_GROUP_SIZES[bits]).add_shared_direction()
    model.add_attention(2, 1).add_experts(KINDS["deco"][0])
    return model.add_experts(ExpertShape(5, 20, top_k=2)).finish()


def layer_vector_model(folder, variant):
    """The logits of token i are the layer's output for input i."""
    prefix = "model.layers.1.mlp."
    w = {k.removeprefix(prefix)[:-7]: np.float32(v) for k, v in LAYER_VECTOR["weights"].items()}
    model, is_deco = RandomModel(folder, 32, hidden=32), variant == "output"
    matrix, table = model.float_matrix, np.zeros((32, 32), np.float32)
    table[:5] = LAYER_VECTOR["input"]
    mean = [w["expert_up_proj"].mean(axis=0)] if is_deco else []
    shared = np.vstack([w["shared_experts.gate_proj"], w["shared_experts.up_proj"]])
    experts = SparseExperts(
        "x",
        "y",
        6,
        router=matrix(np.vstack([w["moe_router"], *mean])),
        up=matrix(w["expert_up_proj"]),
        down=matrix(np.vstack(np.split(w["expert_down_proj"], 6, axis=1))),
        normalise_gates=not is_deco,
        gate_scales=model.tensor(w["router_norm"]),
        activation_norm=model.tensor(w["expert_act.rms_norm"]) if is_deco else None,
        epsilon=1e-5,
        residual="shared",
    )
    # An epsilon that drowns the mean square, and a gain that undoes it, change no bit.
    head = Head("y", matrix(np.eye(32)), model.tensor(np.full(32, 2**20, np.float32)), 2.0**40)
    operators = (
        Embed("x", matrix(table)),
        Linear("x", "inner", matrix(shared), swiglu=True),
        Linear("inner", "shared", matrix(w["shared_experts.down_proj"])),
        experts,
        head,
    )
    model.graph = Graph(operators, 32)
    return model


def assert_gives_the_layer_vector(backend, variant):
    expected, active = LAYER_VECTOR[variant], LAYER_VECTOR["active_experts"]
    together = all_logits(backend, Tree.chain(list(range(5))))
    np.testing.assert_allclose(together, expected, rtol=0, atol=LAYER_VECTOR["atol"])
    assert backend.experts_read() == len(set().union(*active))
    for token in range(5):
        alone = all_logits(backend, Tree.chain([token]))[0]
        np.testing.assert_allclose(alone, expected[token], rtol=0, atol=LAYER_VECTOR["atol"])
        assert backend.experts_read() == len(active[token])


def chosen_by(model, tokens):
    """[rows, experts], for the last operator with experts."""
    choices = []

    def record(*arguments):
        choices.append(route(*arguments))
        return choices[-1]

    reference.run_graph(model.graph, model.weights, tokens, router=record)
    return choices[-1][0]


def _bytes_of(predictions):
    return predictions.ids.tobytes(), predictions.probabilities.tobytes()


def assert_rows_ignore_each_other(sparse, dense, rows=(1, 2, 7, 8, 9, 17, 33)):
    """Also in a chunk of several batches, and when every expert is computed."""
    random = np.random.default_rng(0)
    tree = random_tree(random, 64)
    expected = all_logits(sparse, tree)
    for count in rows:
        first_rows = Tree(tree.tokens[:count], tree.parents[:count])
        for backend in (sparse, dense):
            assert all_logits(backend, first_rows).tobytes() == expected[:count].tobytes(), count
        assert dense.experts_read() == dense.experts
    # A chain keeps only its last 16 rows' logits, so the others are compared by their predictions.
    predicted = _bytes_of(sparse.verify(tree))
    for backend in (sparse, dense):
        assert _bytes_of(backend.prefill(random_tokens(random, 90) + tree.tokens, 90)) == predicted
        chunk = np.stack([backend.logits(90 + row) for row in range(48, 64)])
        assert chunk.tobytes() == expected[48:].tobytes()


def assert_all_ways_give_the_same_tokens(bundle, backend):
    samplings = [{"temperature": 0}, {"temperature": 0.3, "top_k": 4, "seed": 3}]
    answers = []
    for options in ({"tree_size": 1}, {"tree_size": 12}, {"tree_size": 3, "dense_experts": True}):
        with edgespec.load(bundle, backend=backend, context=200, **options) as model:
            answers.append(
                [model.generate("a b a b", raw=True, max_tokens=24, **s) for s in samplings]
            )
    for plain, speculative, dense in zip(*answers, strict=True):
        assert plain.token_ids == speculative.token_ids == dense.token_ids
        assert 0 < plain.expert_share < speculative.expert_share <= dense.expert_share == 1
    assert sum(a.steps for a in answers[1]) < sum(a.steps for a in answers[0])
