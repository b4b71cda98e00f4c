"""Draft heads with random weights, in the layouts that published ones have."""

import json
import tempfile
from pathlib import Path

import safetensors.torch
import torch

from edgespec.bundle.reader import Bundle
from edgespec.bundle.target import Target
from edgespec.head_import import import_head

METHODS = ("eagle3", "eagle", "medusa", "dflash", "dspark", "kangaroo", "cats")
#: Unlike that of any target here.
ROPE_BASE = 700.0


def random_head(folder, method, bundle, *, weights=None, **options):
    """`options` are those of `random_checkpoint`."""
    with tempfile.TemporaryDirectory() as scratch:
        checkpoint = random_checkpoint(Path(scratch, f"random-{method}"), method, bundle, **options)
        import_head(str(checkpoint), Path(bundle), Path(folder), weights=weights, trusted=True)
    return Path(folder)


def random_checkpoint(folder, method, bundle, *, seed=0, vocabulary=None, taps=None, **fields):
    """`vocabulary` is the size of a reduced one, and `fields` are those of config.json.

    Its layers have the target's shape. CATS needs a target of three layers, and Kangaroo of two.
    """
    head = RandomHead(Target(Bundle(Path(bundle))), seed, vocabulary, fields)
    getattr(head, method)(taps and list(taps))
    return save(Path(folder), head.config, head.tensors)


def save(folder, config, tensors, name="model.safetensors"):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {key: tensor.contiguous().clone() for key, tensor in tensors.items()}
    (safetensors.torch.save_file if name.endswith("safetensors") else torch.save)(
        tensors, folder / name
    )
    return folder


def load(folder):
    """The config and the tensors."""
    config = json.loads((folder / "config.json").read_text())
    return config, safetensors.torch.load((folder / "model.safetensors").read_bytes())


class RandomHead:
    def __init__(self, target, seed, vocabulary, fields):
        attention = target.attention
        self.generator, self.tensors = torch.Generator().manual_seed(seed), {}
        self.layers, self.target_width = target.layers, target.hidden_size
        self.layer = {
            "model_type": "llama",
            "vocab_size": target.vocab_size,
            "hidden_size": target.hidden_size,
            "intermediate_size": target.mlp_width or 2 * target.hidden_size,
            "num_hidden_layers": 1,
            "num_attention_heads": attention.heads,
            "num_key_value_heads": attention.kv_heads,
            "head_dim": attention.head_dim,
            "rms_norm_eps": 1e-5,
            "rope_theta": ROPE_BASE,
            "max_position_embeddings": 2048,
        }
        of_layers = {*self.layer, "layer_types", "sliding_window", "rope_scaling", "attention_bias"}
        self.layer |= {name: value for name, value in fields.items() if name in of_layers}
        self.fields = {name: value for name, value in fields.items() if name not in of_layers}
        self.width, self.vocab_size = self.layer["hidden_size"], self.layer["vocab_size"]
        self.logits = vocabulary or self.vocab_size
        if vocabulary:
            ids = torch.randperm(self.vocab_size, generator=self.generator)[:vocabulary].sort()[0]
            self.tensors["d2t"] = ids - torch.arange(vocabulary)

    def eagle3(self, taps):
        usual = [2, self.layers // 2, self.layers - 3]
        taps = taps or (usual if self.layers > 6 else sorted({0, self.layers // 2, self.layers}))
        self.config = {
            "speculators_model_type": "eagle3",
            "transformer_layer_config": self.layer,
            "draft_vocab_size": self.logits,
            "eagle_aux_hidden_state_layer_ids": taps,
        } | self.fields
        self.matrix("fc", self.width, len(taps) * self.target_width)
        if self.fields.get("norm_before_fc"):
            self.norm("input_norm", len(taps) * self.target_width)
        for k in range(len(taps) if self.fields.get("fc_norm") else 0):
            self.norm(f"fc_norm.{k}", self.target_width)
        self.decoder_layers(first_inputs=2 * self.width)
        self.norm("layers.0.hidden_norm")
        self.norm("norm")
        self.lm_head()
        if self.width != self.target_width:
            self.matrix("embed_tokens", self.vocab_size, self.width)
        if "d2t" in self.tensors:
            ids = self.tensors["d2t"] + torch.arange(self.logits)
            self.tensors["t2d"] = torch.zeros(self.vocab_size, dtype=bool).index_fill(0, ids, True)

    def eagle(self, _):
        self.config = {"architectures": ["LlamaForCausalLM"]} | self.layer | self.fields
        self.matrix("fc", self.width, 2 * self.width, bias=self.fields.get("bias", True))
        self.decoder_layers()
        del self.tensors["layers.0.input_layernorm.weight"]
        self.reduced_lm_head()

    def medusa(self, _):
        self.config = {"medusa_num_heads": 3, "medusa_num_layers": 1} | self.fields
        blocks = self.config["medusa_num_layers"]
        for k in range(self.config["medusa_num_heads"]):
            for block in range(blocks):
                self.matrix(f"{k}.{block}.linear", self.width, self.width, bias=True)
            self.lm_head(f"{k}.{blocks}")

    def dflash(self, taps):
        """z-lab's, where only a reduced vocabulary needs an LM head."""
        ids = [tap - 1 for tap in self.block_body(taps)]
        own = {"target_layer_ids": ids, "mask_token_id": self.fields.pop("mask_token_id", 5)}
        self.config = {"architectures": ["DFlashDraftModel"], "dflash_config": own}
        self.config |= self.layer | {"block_size": 5, "num_target_layers": self.layers}
        self.config |= self.fields
        self.reduced_lm_head()

    def dspark(self, taps):
        """DeepSpec's."""
        ids = [tap - 1 for tap in self.block_body(taps)]
        self.config = self.layer | {
            "architectures": ["Qwen3DSparkModel"],
            "target_layer_ids": ids,
            "num_target_layers": self.layers,
            "mask_token_id": 5,
            "block_size": 4,
            "markov_rank": 16,
            "markov_head_type": "vanilla",
        }
        self.config |= self.fields
        self.matrix("embed_tokens", self.vocab_size, self.width)
        self.lm_head()
        if rank := self.config["markov_rank"]:
            self.matrix("markov_head.markov_w1", self.vocab_size, rank)
            self.matrix("markov_head.markov_w2", self.logits, rank, scale=3)
        self.matrix("confidence_head.proj", 1, self.width + rank, bias=True)

    def kangaroo(self, taps):
        [early] = taps or [min(2, self.layers - 1)]
        self.config = self.layer | {"exit_layer": early} | self.fields
        self.adapter("")
        self.reduced_lm_head()

    def cats(self, taps):
        deep = max(2, self.layers // 2)
        early, deep = taps or (min(3, deep - 1), deep)
        self.config = self.layer | {"exit_layer": early, "verifier_layer": deep} | self.fields
        self.adapter("drafter.")
        self.adapter("verifier.")
        self.reduced_lm_head()

    def block_body(self, taps):
        taps = taps or sorted({1, max(1, self.layers // 2), max(1, self.layers - 2)})
        self.layer["model_type"] = "qwen3"
        self.matrix("fc", self.width, len(taps) * self.target_width)
        self.decoder_layers()
        self.norm("hidden_norm")
        self.norm("norm")
        return taps

    def adapter(self, prefix):
        for index in range(self.layer["num_hidden_layers"]):
            self.attention(f"{prefix}layers.{index}.", self.width)
        self.norm(f"{prefix}norm")

    def decoder_layers(self, first_inputs=None):
        for index in range(self.layer["num_hidden_layers"]):
            prefix, wide = f"layers.{index}.", self.layer["intermediate_size"]
            self.attention(prefix, (index == 0 and first_inputs) or self.width)
            self.norm(f"{prefix}post_attention_layernorm")
            self.matrix(f"{prefix}mlp.gate_proj", wide, self.width)
            self.matrix(f"{prefix}mlp.up_proj", wide, self.width)
            self.matrix(f"{prefix}mlp.down_proj", self.width, wide)

    def attention(self, prefix, inputs):
        dim, bias = self.layer["head_dim"], self.layer.get("attention_bias", False)
        queries, keys = (dim * self.layer[f"num_{n}_heads"] for n in ("attention", "key_value"))
        self.norm(f"{prefix}input_layernorm")
        for letter, rows in zip("qkv", (queries, keys, keys), strict=True):
            self.matrix(f"{prefix}self_attn.{letter}_proj", rows, inputs, bias, scale=1.5)
        self.matrix(f"{prefix}self_attn.o_proj", self.width, queries, bias, scale=2)
        if self.layer["model_type"] == "qwen3":
            self.norm(f"{prefix}self_attn.q_norm", dim)
            self.norm(f"{prefix}self_attn.k_norm", dim)

    def reduced_lm_head(self):
        if "d2t" in self.tensors:
            self.lm_head()

    def lm_head(self, module="lm_head"):
        self.matrix(module, self.logits, self.width, scale=2)

    def matrix(self, module, outputs, inputs, bias=False, scale=1):
        self.tensors[f"{module}.weight"] = self.normal(outputs, inputs) * scale * inputs**-0.5
        if bias:
            self.tensors[f"{module}.bias"] = 0.3 * self.normal(outputs)

    def norm(self, module, width=None):
        self.tensors[f"{module}.weight"] = 1 + 0.3 * self.normal(width or self.width)

    def normal(self, *shape):
        return torch.randn(shape, generator=self.generator)
