"""Writes a checkpoint with random weights, at a published model's sizes and in its layout.

python -m benchmarks.random_family qwen3.5-0.8b FOLDER
"""

import argparse
import itertools
import json
from pathlib import Path
from typing import Any

import torch
import transformers

from edgespec.selftest.shapes import SHAPES, Shape

_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Control characters, as a byte-level vocabulary spells them. No benchmark's text has any.
_FILLERS = [chr(256 + byte) for byte in (*range(1, 9), *range(14, 28))]


def _qwen(shape: Shape) -> dict[str, Any]:
    assert shape.delta
    return {
        "model_type": "qwen3_5_text",
        "linear_num_key_heads": shape.delta.key_heads,
        "linear_num_value_heads": shape.delta.value_heads,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
            "mrope_section": [11, 11, 10],
            "mrope_interleaved": True,
        },
    }


def _gemma(shape: Shape) -> dict[str, Any]:
    assert shape.gemma
    return {"model_type": "gemma3_text", "sliding_window": shape.gemma.window}


FAMILIES = {"qwen3.5-0.8b": _qwen, "gemma3-1b": _gemma}


def write_checkpoint(folder: Path, name: str) -> None:
    shape = SHAPES[name]
    config = transformers.AutoConfig.for_model(
        **FAMILIES[name](shape),
        vocab_size=shape.vocab_size,
        hidden_size=shape.hidden,
        intermediate_size=shape.inner,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        head_dim=shape.head_dim,
        max_position_embeddings=32768,
        tie_word_embeddings=True,
        bos_token_id=1,
        eos_token_id=2,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(_TOKENIZER).save_pretrained(folder)
    _fill_vocabulary(folder / "tokenizer.json", shape.vocab_size)


def _fill_vocabulary(path: Path, size: int) -> None:
    """With tokens and merges that no text has, so that the tokenizer takes a real one's memory."""
    definition = json.loads(path.read_bytes())
    vocabulary, merges = definition["model"]["vocab"], definition["model"]["merges"]
    words = (word for n in itertools.count(1) for word in itertools.product(_FILLERS, repeat=n))
    while len(vocabulary) < size:
        *start, last = next(words)
        if (token := "".join([*start, last])) not in vocabulary:
            vocabulary[token] = len(vocabulary)
            merges += [["".join(start), last]] if start else []
    path.write_text(json.dumps(definition))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=FAMILIES)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    if arguments.folder.exists() and any(arguments.folder.iterdir()):
        parser.error(f"{arguments.folder} is not empty; choose another folder")
    write_checkpoint(arguments.folder, arguments.model)


if __name__ == "__main__":
    main()
