"""Tiny checkpoints with random weights, in the forms that real ones have."""

import functools
import io
import json
from pathlib import Path

import sentencepiece
import tokenizers
import torch
import transformers

import edgespec_export
from edgespec.bundle.manifest import checksum_of

TEXT = (Path(edgespec_export.__file__).parent / "texts/calibration.txt").read_text("utf-8")
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
INST = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% else %}{{ m.content + eos_token }}{% endif %}{% endfor %}"
)
VOCAB_SIZE = 403
SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 700,
    "initializer_range": 0.15,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}
_MULTIPLIERS = {
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "attention_multiplier": 0.1,
    "logits_scaling": 0.7,
}
_FIELDS_OF_FAMILIES = {
    "granite": _MULTIPLIERS,
    "granitemoe": _MULTIPLIERS | {"num_local_experts": 7, "num_experts_per_tok": 3},
    "granitemoehybrid": _MULTIPLIERS
    | {
        "layer_types": ["attention"] * 2,
        "num_local_experts": 0,
        "shared_intermediate_size": 90,
        "position_embedding_type": "rope",
        "mamba_n_heads": 2,
    },
    "mixtral": {"num_local_experts": 4},
    "qwen3": {"head_dim": 20},
    "qwen3_moe": {
        "head_dim": 20,
        "num_experts": 9,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 21,
    },
}


@functools.cache
def _byte_level_definition():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([TEXT], trainer)
    return tokenizer.to_str()


def encode(text):
    return tokenizers.Tokenizer.from_str(_byte_level_definition()).encode(text).ids


def save_byte_level_tokenizer(folder, template=CHATML):
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(_byte_level_definition()),
        eos_token="<|im_end|>",
        chat_template=template,
    )
    tokenizer.save_pretrained(folder)


def save_sentencepiece_tokenizer(folder, template=INST):
    """As Llama 2 came: tokenizer.model alone, and the template inside tokenizer_config.json."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(line for line in TEXT.splitlines() if line.isascii()),
        model_writer=model,
        model_type="bpe",
        vocab_size=VOCAB_SIZE,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    config = {
        "tokenizer_class": "LlamaTokenizer",
        "add_bos_token": True,
        "bos_token": "<s>",
        "eos_token": "</s>",
        "unk_token": "<unk>",
        "chat_template": template,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def random_model(family="llama", **fields):
    torch.manual_seed(0)
    extra = _FIELDS_OF_FAMILIES.get(family, {})
    config = transformers.AutoConfig.for_model(family, **(SIZES | extra | fields))
    model = transformers.AutoModelForCausalLM.from_config(
        config, dtype=torch.float32, experts_implementation="eager"
    ).eval()
    # transformers starts norms at one and biases at zero, which would hide a mix-up.
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.3 * torch.randn_like(parameter)
        # So that answers seldom end by chance.
        model.lm_head.weight[config.eos_token_id] *= 0.01
    return model


def save(folder, model=None, tokenizer=save_byte_level_tokenizer, **options):
    (model or random_model()).save_pretrained(folder, **options)
    tokenizer(folder)
    return folder


def edit_json(path, remove=(), **changes):
    fields = json.loads(path.read_text())
    path.write_text(json.dumps({k: v for k, v in fields.items() if k not in remove} | changes))


def edit_manifest(bundle, **changes):
    """As if export had written it so."""
    path = bundle / "manifest.json"
    edit_json(path, **changes)
    edit_json(path, checksum=checksum_of(json.loads(path.read_text())))
