"""Imported heads, run by the real runtime, against their authors' libraries or a reference."""

import contextlib
import dataclasses
import functools
import itertools
import random
from pathlib import Path

import numpy as np
import pytest
import torch

from edgespec import ExportError, head_import
from edgespec.bundle.head_bundle import HeadBundle
from edgespec.bundle.reading import Reading
from edgespec.heads.agreement import Agreement
from edgespec.load_options import LoadOptions
from edgespec.opening import open_model
from edgespec.tree import TOP_K, Tree
from edgespec_export import export_bundle
from tests.support import checkpoints, head_oracles, heads, sharing
from tests.support.checkpoints import VOCAB_SIZE
from tests.support.head_oracles import Reference
from tests.support.marks import exhaustive_only

# The oracles were written for an earlier transformers.
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")

LAYERS, PADDED_SIZE = 12, 448
IDS = "eagle_aux_hidden_state_layer_ids"
#: Rows 1 and 2 are the root's children, and 3 and 4 theirs. The side branch ends with row 4.
PARENTS = [-1, 0, 0, 1, 2]


@dataclasses.dataclass
class Target:
    model: torch.nn.Module
    checkpoint: Path
    bundle: Path


@pytest.fixture(scope="module")
def target_of(tmp_path_factory):
    """Their vocabularies are padded. Granite's tables are tied, and so both are scaled."""

    @functools.cache
    def make(family):
        sizes = {"num_hidden_layers": LAYERS, "vocab_size": PADDED_SIZE, "initializer_range": 0.08}
        model = checkpoints.random_model(family, tie_word_embeddings=family == "granite", **sizes)
        saved = checkpoints.save(tmp_path_factory.mktemp(family), model)
        path = sharing.run_folder(tmp_path_factory) / f"deep-{family}"
        bundle = sharing.made_once(path, lambda output: export_bundle(str(saved), output, "fp32"))
        return Target(model, saved, bundle)

    return make


@pytest.fixture
def target(request, target_of):
    return target_of(getattr(request, "param", "llama"))


on_both_targets = pytest.mark.parametrize(
    "target", [exhaustive_only("llama"), "granite"], indirect=True
)


@pytest.fixture(autouse=True)
def _without_trials(monkeypatch):
    """They would build each head a second time. test_import.py has them."""
    nothing = Agreement(np.zeros(0, bool), None, 0.0)
    monkeypatch.setattr(
        head_import, "_trials", lambda *_: contextlib.nullcontext(lambda _: nothing)
    )
    with torch.no_grad():
        yield


@pytest.fixture
def make(tmp_path, target):
    numbers = itertools.count()

    def make(method, **options):
        folder = tmp_path / f"{method}-{next(numbers)}"
        return heads.random_checkpoint(
            folder, method, target.bundle, vocab_size=PADDED_SIZE, **options
        )

    return make


def imported(folder, target, **options):
    output = folder.with_name(f"{folder.name}-head")
    head_import.import_head(str(folder), target.bundle, output, trusted=True, **options)
    return output


def guesses(head, target, prompt_tokens):
    """The text, the drafted tokens and the guesses of two trees. A side branch is kept between."""
    chance = random.Random(0)
    text = [chance.randrange(VOCAB_SIZE) for _ in range(prompt_tokens + 1)]
    with contextlib.ExitStack() as closing:
        model = open_model(target.bundle, LoadOptions(backend="cpu"), head=HeadBundle(head))
        backend = closing.enter_context(contextlib.closing(model.backend))
        network = model.open_head(closing)
        backend.prefill(text[:-1], prompt_tokens, None, network.place(prompt_tokens))
        backend.keep(range(prompt_tokens))
        network.commit(range(prompt_tokens), text[1:])
        for _ in range(2):
            tree = Tree([text[-1], *chance.sample(range(VOCAB_SIZE), 4)], PARENTS)
            for rows in ([0], [1, 2], [3, 4]):
                found = network.guess([PARENTS[r] for r in rows], [tree.tokens[r] for r in rows])
                for index, row in enumerate(rows):
                    drafted = [tree.tokens[each] for each in tree.path_to(row)[1:]]
                    yield "draft", text, drafted, found.rows(index, index + 1)
            if network.method == "cats":
                chain = [tree.tokens[row] for row in tree.path_to(4)]
                yield "verifier", text, chain[1:], network.second_opinion(chain).rows(2, 3)
            backend.verify(tree, None, network.place(len(tree)))
            backend.keep(tree.path_to(4))
            following = [tree.tokens[2], tree.tokens[4], chance.randrange(VOCAB_SIZE)]
            network.commit(tree.path_to(4), following)
            text = text + following


def error(head, target, oracle, *, d2t=None, verifier=None, is_shortlisted=False, prompt_tokens=20):
    """The largest of a guess's log-probability. Ids that only pad the vocabulary have no share."""
    errors = []
    for network, text, drafted, found in guesses(head, target, prompt_tokens):
        own = (oracle if network == "draft" else verifier)(text, drafted)
        ids = torch.arange(len(own)) + (0 if d2t is None else d2t)
        logits = torch.full([PADDED_SIZE], -torch.inf).index_copy(0, ids, own)[:VOCAB_SIZE]
        expected, got = logits.log_softmax(0).numpy(), np.log(found.probabilities[0])
        differences = got - expected[found.ids[0]]
        if is_shortlisted:
            errors.append(np.ptp(differences))
        else:
            errors += [*differences, *(got - np.sort(expected)[::-1][:TOP_K])]
    return np.abs(errors).max()


def assert_matches(folder, target, oracle, *, like=None, original=None, **options):
    """`like` is a checkpoint with the same vocabulary, in the file that `heads.load` reads."""
    d2t = heads.load(like or folder)[1].get("d2t")
    head = imported(folder, target, original=original)
    assert error(head, target, oracle, d2t=d2t, **options) < 1e-3
    return HeadBundle(head).manifest.design


def rewritten(folder, config, renames=(), without=(), name="model.safetensors"):
    tensors = {k: v for k, v in heads.load(folder)[1].items() if k not in without}
    for old, new in dict(renames).items():
        tensors = {key.replace(old, new): tensor for key, tensor in tensors.items()}
    return heads.save(folder.with_name(f"{folder.name}-rewritten"), config, tensors, name)


def saved_by_library(head, folder):
    head.save_pretrained(saved := folder.with_name(f"{folder.name}-saved"))
    return saved


def eagle3_oracle(folder, target):
    head = head_oracles.speculators_model(folder, target.model)
    return head_oracles.speculators_eagle3(head, target.model)


SWITCHES = [
    {},
    {"norm_before_residual": True, "model_type": "qwen3", "head_dim": 16},
    {"norm_before_fc": True, "attention_bias": True, "taps": (3, 7, LAYERS)},
    {"fc_norm": True, "norm_output": True, "num_hidden_layers": 2, "taps": (0, 5)},
]


@pytest.mark.parametrize(
    ("target", "switches"),
    [
        *(("llama", each) for each in SWITCHES),
        exhaustive_only("granite", SWITCHES[0]),
        ("granite", SWITCHES[3]),
    ],
    indirect=["target"],
    ids=str,
)
def test_eagle3_as_speculators_saves_it(make, target, switches):
    folder = make("eagle3", vocabulary=150, **switches)
    head = head_oracles.speculators_model(folder, target.model)
    oracle = head_oracles.speculators_eagle3(head, target.model)
    design = assert_matches(saved_by_library(head, folder), target, oracle)
    # The library saves a copy of the embedding, and some of these ids only pad the vocabulary.
    assert not [tensor for tensor in design.tensors if "embed_tokens" in tensor.name]
    assert design.vocabulary.shape[0] < 150


MIDLAYER = {"layers.0.": "midlayer."}
FORGED = {"architectures": ["LlamaForCausalLMEagle3"], "eagle_config": {IDS: [0, 3, 9]}}
DEEPSPEC = {"architectures": ["Qwen3Eagle3Model"], "target_layer_ids": [-1, 2, 4, 7, 9]}


@pytest.mark.parametrize(
    ("fields", "taps", "layout"),
    [
        pytest.param(
            {"architectures": ["LlamaForCausalLM"]},
            (2, 6, 9),
            {"renames": MIDLAYER, "name": "pytorch_model.bin"},
            id="SafeAILab",
        ),
        pytest.param(FORGED, (1, 4, 10), {"renames": MIDLAYER}, id="SpecForge"),
        pytest.param(
            {"architectures": ["Eagle3LlamaForCausalLM"], "tie_word_embeddings": True},
            (2, 6, 9),
            {"renames": MIDLAYER},
            id="AngelSlim",
        ),
        pytest.param(FORGED, (1, 4, 10), {"without": ["t2d"]}, id="ModelOpt"),
        pytest.param(
            FORGED | {"eagle_config": {IDS: [6, 9, LAYERS]}},
            (6, 9, LAYERS),
            {"without": ["t2d"]},
            id="ModelOpt, whose ids can only be taps",
        ),
        pytest.param(DEEPSPEC, (0, 3, 5, 8, 10), {}, id="DeepSpec"),
    ],
)
def test_eagle3_in_other_layouts(make, target, fields, taps, layout):
    own = {"model_type": "qwen3"} if fields is DEEPSPEC else {"vocabulary": 150}
    folder = make("eagle3", taps=taps, **own)
    config = heads.load(folder)[0]["transformer_layer_config"] | fields
    other = rewritten(folder, config, **layout)
    assert assert_matches(other, target, eagle3_oracle(folder, target), like=folder).taps == taps


@pytest.mark.parametrize(
    "wrong",
    [
        Reading(taps=(1, 5, 8)),
        exhaustive_only(Reading(taps=(3, 7, 10))),
        Reading(norm_output=True),
        Reading(rope_base=10_000.0),
    ],
    ids=str,
)
def test_the_comparison_notices_a_wrong_reading(make, target, wrong):
    folder = make("eagle3")
    head = imported(folder, target, overrides=wrong)
    assert error(head, target, eagle3_oracle(folder, target)) > 0.05


@on_both_targets
def test_a_heads_own_tables_win_even_if_it_says_that_they_are_tied(make, target):
    folder = make("eagle3", tie_word_embeddings=True)
    config, tensors = heads.load(folder)
    # It differs from the target's only in the row of the first root.
    table = target.model.model.embed_tokens.weight.clone()
    table[next(guesses(imported(folder, target), target, 20))[1][-1]] *= -1
    heads.save(folder, config, tensors | {"embed_tokens.weight": table})
    assert_matches(folder, target, eagle3_oracle(folder, target))


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32},
        {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 32}
        | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
    ],
    ids=["yarn", "llama3"],
)
def test_a_text_longer_than_the_head_was_trained_on(make, target, rope):
    folder = make("eagle3", rope_scaling=rope, max_position_embeddings=128)
    assert_matches(folder, target, eagle3_oracle(folder, target), prompt_tokens=140)


@pytest.mark.parametrize(
    "fields",
    [
        {"layer_types": ["sliding_attention"], "sliding_window": 6},
        {"hidden_size": 48, "target_hidden_size": 72},
    ],
    ids=["window", "another width"],
)
def test_eagle3_variants(make, target, fields):
    folder = make("eagle3", **fields)
    assert_matches(folder, target, Reference(folder, target.model).eagle3)


def test_every_layer_of_deepspecs_eagle3_reads_the_embedding(make, target):
    folder, second = (make("eagle3", model_type="qwen3", seed=seed) for seed in range(2))
    config, tensors = heads.load(folder)
    config["transformer_layer_config"]["num_hidden_layers"] = 2
    added = {k.replace(".0.", ".1."): v for k, v in heads.load(second)[1].items()}
    heads.save(folder, config, added | tensors)
    fields = config["transformer_layer_config"] | DEEPSPEC | {"target_layer_ids": [1, 5, 8]}
    assert_matches(rewritten(folder, fields), target, Reference(folder, target.model).eagle3)


SLIDING = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
Z_LAB = [
    {"num_hidden_layers": 2, "mask_token_id": VOCAB_SIZE + 7},
    {"input_embedding_scale": 3.0, "output_multiplier": 0.6, "taps": (1, LAYERS)},
    SLIDING | {"sliding_window": 7, "use_sliding_window": True, "attention_bias": True},
    SLIDING | {"sliding_window": 7, "use_sliding_window": True, "is_causal": False},
    {"is_causal": True},
    {"final_logit_softcapping": 1.5},
]


@pytest.mark.parametrize(
    ("target", "fields"),
    [*(("llama", each) for each in Z_LAB), *(("granite", each) for each in Z_LAB[:2])],
    indirect=["target"],
    ids=str,
)
def test_dflash_as_z_lab_saves_it(make, target, fields):
    folder = make("dflash", **fields)
    head = head_oracles.z_lab_model(folder)
    assert_matches(
        saved_by_library(head, folder),
        target,
        head_oracles.z_lab_block(head, target.model),
        original=str(target.checkpoint),
        is_shortlisted="final_logit_softcapping" in fields,
    )


def test_dflash_without_layer_ids(make, target):
    folder = make("dflash", num_hidden_layers=3, taps=(1, 2, 3))
    checkpoints.edit_json(folder / "config.json", dflash_config={"mask_token_id": 9})
    oracle = head_oracles.z_lab_block(head_oracles.z_lab_model(folder), target.model)
    assert assert_matches(folder, target, oracle).taps == (2, 6, 10)


def test_a_mask_token_beyond_the_bundle_needs_the_targets_own_checkpoint(make, target, target_of):
    folder = make("dflash", mask_token_id=VOCAB_SIZE)
    with pytest.raises(ExportError, match=r"mask token .* \(403\) .* as --original"):
        imported(folder, target)
    with pytest.raises(ExportError, match="has another embedding than the bundle"):
        imported(folder, target, original=str(target_of("granite").checkpoint))


def in_speculators_layout(folder, kind, taps, logits, without=(), **fields):
    config = heads.load(folder)[0]
    own = {"architectures", "dflash_config", "block_size", "target_layer_ids", "mask_token_id"}
    layer = {name: value for name, value in config.items() if name not in own}
    fields |= {"speculators_model_type": kind, "transformer_layer_config": layer}
    fields |= {"aux_hidden_state_layer_ids": taps, "draft_vocab_size": logits}
    fields |= {"block_size": config["block_size"], "mask_token_id": 5}
    return rewritten(folder, fields, without=without)


# Its window starts at the root's for every row, so only a wide one is the same as z-lab's.
WIDE = SLIDING | {"sliding_window": 100, "use_sliding_window": True}


@pytest.mark.parametrize(
    ("kind", "options", "fields"),
    [
        ("dflash", {"vocabulary": 150} | WIDE, {}),
        ("dflash", WIDE, {"sliding_window_non_causal": True, "sample_from_anchor": True}),
        ("dspark", {"vocabulary": 64, "num_hidden_layers": 2}, {"markov_rank": 16}),
        ("dspark", {"vocabulary": 64}, {"markov_rank": 16, "sample_from_anchor": False}),
    ],
    ids=str,
)
def test_blocks_as_speculators_saves_them(make, target, kind, options, fields):
    taps, logits = [2, 5, LAYERS], options.get("vocabulary", PADDED_SIZE)
    made = make(kind, taps=taps, **options)
    folder = in_speculators_layout(made, kind, taps, logits, ["embed_tokens.weight"], **fields)
    head = head_oracles.speculators_model(folder, target.model)
    oracle = head_oracles.speculators_block(head, target.model)
    assert_matches(saved_by_library(head, folder), target, oracle)


@on_both_targets
@pytest.mark.parametrize("rank", [0, 16], ids=["DFlash", "DSpark"])
def test_blocks_in_deepspecs_layout(make, target, rank):
    taps, mask = [1, 4, 9], {"mask_token_id": PADDED_SIZE - 1}
    folder = make("dspark", taps=taps, markov_rank=rank, **mask)
    fields = {"markov_rank": rank, "confidence_head_with_markov": bool(rank)}
    twin = in_speculators_layout(folder, "dspark", taps, PADDED_SIZE, **fields)
    checkpoints.edit_json(twin / "config.json", **mask)
    head = head_oracles.speculators_model(twin, target.model)
    oracle = head_oracles.speculators_block(head, target.model)
    assert_matches(folder, target, oracle, is_shortlisted=bool(rank))


def test_a_block_of_another_width(make, target):
    taps, fields = [1, 4], {"markov_rank": 0, "enable_confidence_head": False}
    folder = make("dspark", taps=taps, hidden_size=160, target_hidden_size=72, markov_rank=0)
    without = ["fc.weight", "confidence_head.proj.weight", "confidence_head.proj.bias"]
    twin = in_speculators_layout(folder, "dspark", taps, PADDED_SIZE, without, **fields)
    # The library makes `fc` for taps of the head's own width, so it is replaced afterwards.
    config, tensors = heads.load(twin)
    weight = heads.load(folder)[1]["fc.weight"]
    heads.save(twin, config, tensors | {"fc.weight": torch.zeros(160, 320)})
    head = head_oracles.speculators_model(twin, target.model)
    head.fc.weight = torch.nn.Parameter(weight)
    assert_matches(folder, target, head_oracles.speculators_block(head, target.model))


REFERENCES = [
    ("medusa", {}),
    ("medusa", {"vocabulary": 150, "medusa_num_layers": 2}),
    ("eagle", {}),
    ("eagle", {"vocabulary": 150, "bias": False, "num_hidden_layers": 2, "attention_bias": True}),
    ("kangaroo", {}),
    ("kangaroo", {"vocabulary": 150, "num_hidden_layers": 2, "taps": [LAYERS - 1]}),
    ("cats", {}),
    ("cats", {"vocabulary": 150, "num_key_value_heads": 6, "taps": [1, 10]}),
]


@pytest.mark.parametrize(
    ("target", "method", "options"),
    [
        *(("llama", *each) for each in REFERENCES[1::2]),
        *(exhaustive_only("llama", *each) for each in REFERENCES[::2]),
        *(("granite", *each) for each in REFERENCES[::2]),
        *(exhaustive_only("granite", *each) for each in REFERENCES[1::2]),
    ],
    indirect=["target"],
    ids=str,
)
def test_against_the_reference(make, target, method, options):
    folder = make(method, **options)
    reference = Reference(folder, target.model)
    assert_matches(folder, target, getattr(reference, method), verifier=reference.cats_verifier)


def test_medusa_as_published(make, target):
    """Its config asks for fewer heads than its pickle has."""
    folder = make("medusa")
    config = {"medusa_num_heads": 2, "medusa_num_layers": 1, "base_model_name_or_path": "a/b"}
    published = rewritten(folder, config, name="medusa_lm_head.pt")
    assert_matches(published, target, Reference(folder, target.model).medusa, like=folder)


@pytest.mark.parametrize("fields", [{}, {"eagle_config": {"use_aux_hidden_state": False}}])
def test_eagle_as_published(make, target, fields):
    folder = make("eagle", **fields)
    config, tensors = heads.load(folder)
    tensors["embed_tokens.weight"] = torch.randn(PADDED_SIZE, 72)
    heads.save(folder, config, tensors)
    # Older files have the frequencies too.
    tensors["layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(6)
    published = heads.save(folder.with_name("published"), config, tensors, "pytorch_model.bin")
    assert_matches(published, target, Reference(folder, target.model).eagle, like=folder)


def test_kangaroo_as_published(make, target):
    folder = make("kangaroo", taps=[2])
    config = {k: v for k, v in heads.load(folder)[0].items() if k not in ("exit_layer", "head_dim")}
    published = rewritten(folder, config, name="pytorch_model.bin")
    assert_matches(published, target, Reference(folder, target.model).kangaroo, like=folder)


def test_cats_in_a_folder_for_each_adapter(make, target, tmp_path):
    """Without stated layers, 15 is too deep for this target, so the verifier follows 10."""
    folder = make("cats", taps=[3, 10])
    config, tensors = heads.load(folder)
    del config["exit_layer"], config["verifier_layer"]
    for prefix, name in [("drafter.", "draft"), ("verifier.", "shallow")]:
        own = {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}
        heads.save(tmp_path / "both" / name, config, own, "pytorch_model.bin")
    reference = Reference(folder, target.model)
    options = {"like": folder, "verifier": reference.cats_verifier}
    assert_matches(tmp_path / "both", target, reference.cats, **options)


@pytest.mark.parametrize(
    ("weights", "most"), [exhaustive_only("fp16", 0.02), ("int8", 0.2), ("int4", 2.0)]
)
def test_rounding_keeps_a_head_near_its_oracle(make, target, weights, most):
    folder = make("eagle3")
    head = imported(folder, target, weights=weights)
    assert most / 20 < error(head, target, Reference(folder, target.model).eagle3) < most
