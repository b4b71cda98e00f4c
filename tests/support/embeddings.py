"""Tiny random sentence-transformers models, and what transformers computes with them."""

import json
import string

import numpy as np
import safetensors.torch
import torch
import transformers

from edgespec_export import export_embedding_bundle
from tests.support import sharing

MOST_TOKENS, WIDTH = 38, 32
TEXTS = [
    "",
    "Where is the lift?",
    "OPEN 9-17",
    "caf\u00e9 \u706b",
    "a b c d e f g h i j k l",
    "exit",
]
_PIECES = [*string.ascii_lowercase, *string.digits, *string.ascii_uppercase, "?", "-", "!", "#"]
_SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
VOCABULARY = [*_PIECES, *(f"##{piece}" for piece in _PIECES[:35]), *_SPECIAL[2:4], *_SPECIAL[:2]]
VOCABULARY += [_SPECIAL[4], "the", "where", "is", "lift"]
_SIZES = {"num_hidden_layers": 2, "num_attention_heads": 4, "hidden_size": WIDTH}


def save_model(folder, family="bert", pooling=None, dense=0, normalise=True, **settings):
    """In the layout that most published models have. [CLS] and [SEP] are 101 and 102, as BERT's."""
    torch.manual_seed(0)
    fields = {"hidden_dim" if family == "distilbert" else "intermediate_size": 96}
    fields |= {"vocab_size": len(VOCABULARY), "max_position_embeddings": 160, "pad_token_id": 103}
    config = transformers.AutoConfig.for_model(family, **_SIZES, **fields)
    model = transformers.AutoModel.from_config(config)
    for name, parameter in model.named_parameters():
        parameter.data.normal_(float("norm.weight" in name.lower()), 0.15)
    model.save_pretrained(folder)
    vocabulary = {piece: index for index, piece in enumerate(VOCABULARY)}
    transformers.BertTokenizer(vocabulary, do_lower_case=False).save_pretrained(folder)

    def write(name, value):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(value))

    kinds = ["Transformer", "Pooling", *["Dense"] * bool(dense), *["Normalize"] * normalise]
    paths = ["", *(f"{index}_{kind}" for index, kind in enumerate(kinds) if index)]
    modules = enumerate(zip(paths, kinds, strict=True))
    write(
        "modules.json",
        [
            {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for i, (path, kind) in modules
        ],
    )
    pooling = pooling or {"pooling_mode_mean_tokens": True}
    write("1_Pooling/config.json", {"word_embedding_dimension": WIDTH, **pooling})
    write("sentence_bert_config.json", {"max_seq_length": MOST_TOKENS, "do_lower_case": True})
    write("config_sentence_transformers.json", settings)
    if dense:
        tanh = "torch.nn.modules.activation.Tanh"
        sizes = {"in_features": dense, "out_features": 12, "bias": True}
        write("2_Dense/config.json", sizes | {"activation_function": tanh})
        tensors = {"linear.weight": torch.randn(12, dense) / 8, "linear.bias": torch.randn(12)}
        safetensors.torch.save_file(tensors, folder / "2_Dense/model.safetensors")
    return folder


def rows_of(folder, texts):
    """The last layer's, for each text alone."""
    model = transformers.AutoModel.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    cut = {"truncation": True, "max_length": MOST_TOKENS, "return_tensors": "pt"}
    with torch.no_grad():
        return [model(tokenizer(t.lower(), **cut).input_ids).last_hidden_state[0] for t in texts]


def mean_vectors(folder, texts):
    means = torch.stack([rows.mean(0) for rows in rows_of(folder, texts)])
    return torch.nn.functional.normalize(means).numpy()


def cosines(a, b):
    return (a * b).sum(-1) / np.linalg.norm(a, axis=-1) / np.linalg.norm(b, axis=-1)


def shared_model(tmp_path_factory):
    prompts = {"query": "where: "}
    path = sharing.run_folder(tmp_path_factory) / "tiny-bert"
    return sharing.made_once(path, lambda folder: save_model(folder, prompts=prompts))


def shared_bundle(tmp_path_factory, source=None, name="tiny-embeddings", weights="int8"):
    source = source or shared_model(tmp_path_factory)
    path = sharing.run_folder(tmp_path_factory) / name
    return sharing.made_once(path, lambda to: export_embedding_bundle(str(source), to, weights))
