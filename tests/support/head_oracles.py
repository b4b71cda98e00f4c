"""What a draft head should compute, from transformers' hidden states and the head's checkpoint.

Each oracle is a function of the text up to the root, and of the tokens drafted below the root.
It gives the logits of the next token, in the order of the head's own vocabulary.
"""

import functools
import importlib
import sys
import types

import torch
import transformers
from torch.nn import functional
from transformers.models.llama import modeling_llama

from tests.support import heads
from tests.support.versions import folder_of


@functools.cache
def library(module):
    sys.path.append(str(folder_of("head-oracles")))
    # Only for training, and it would import openai and datasets.
    sys.modules["speculators.train.data"] = types.SimpleNamespace(BatchType=dict)
    return importlib.import_module(module)


def streams(model, tokens):
    """What enters each layer, and then what enters the final norm."""
    last = []
    with model.model.norm.register_forward_pre_hook(lambda _, inputs: last.append(inputs[0])):
        states = model(torch.tensor([tokens]), output_hidden_states=True).hidden_states
    return [*states[:-1], *last]


def joined(model, tokens, taps):
    found = streams(model, tokens)
    return torch.cat([found[tap] for tap in taps], -1)


def _with_tables(tensors, model):
    tables = {"embed_tokens.weight": model.model.embed_tokens, "lm_head.weight": model.lm_head}
    return {name: table.weight for name, table in tables.items()} | tensors


def speculators_model(folder, model):
    config, tensors = heads.load(folder)
    package = library("speculators")
    name = {"eagle3": "Eagle3", "dflash": "DFlash", "dspark": "DSpark"}[
        config["speculators_model_type"]
    ]
    verifier = {"name_or_path": None, "architectures": []}
    config["speculators_config"] = {
        "algorithm": name.lower(),
        "proposal_methods": [{"proposal_type": "greedy"}],
        "default_proposal_method": "greedy",
        "verifier": verifier,
    }
    parsed = getattr(package, f"{name}SpeculatorConfig").from_dict(config)
    parsed.transformer_layer_config._attn_implementation = "eager"
    head = getattr(package, f"{name}DraftModel")(parsed).eval()
    missing, unexpected = head.load_state_dict(_with_tables(tensors, model), strict=False)
    assert (unexpected, [n for n in missing if not n.startswith(("verifier_", "t2d"))]) == ([], [])
    return head


def _outputs_of(module, run):
    outputs = []
    with module.register_forward_hook(lambda *call: outputs.append(call[-1])):
        run()
    return outputs


def speculators_eagle3(head, model):
    def logits(text, drafted):
        states = joined(model, text[:-1], head.config.eagle_aux_hidden_state_layer_ids)
        tokens = torch.tensor([text[1:] + drafted])
        inputs = functional.pad(states, (0, 0, 0, len(drafted))), tokens, torch.zeros_like(tokens)
        steps = _outputs_of(head.lm_head, lambda: head(*inputs, ttt_steps=len(drafted) + 1))
        return steps[-1][0, len(text) - 2]

    return logits


def speculators_block(head, model):
    def logits(text, drafted):
        tokens = torch.tensor([text + [0] * head.block_size])
        states = joined(model, tokens[0].tolist(), head.target_layer_ids)
        is_root = (torch.arange(tokens.shape[1]) == len(text) - 1)[None]
        unused = torch.zeros(*tokens.shape, head.hidden_size), torch.zeros_like(tokens)
        hidden, slots, *_ = head._backbone_forward(states, tokens, is_root, *unused, max_anchors=1)
        found = slots[0, len(drafted) + (not head.config.sample_from_anchor)]
        if markov := getattr(head, "markov_head", None):
            previous = torch.tensor([[(text + drafted)[-1]]])
            found = found + markov.block_bias(prev_token_ids=previous, hidden_states=hidden)[0, 0]
        return found

    return logits


def z_lab_model(folder):
    config, tensors = heads.load(folder)
    head = library("dflash.model").DFlashDraftModel(transformers.Qwen3Config(**config)).eval()
    head.load_state_dict(tensors)
    return head


def z_lab_block(head, model):
    package = library("dflash.model")

    def logits(text, drafted):
        states = model(torch.tensor([text[:-1]]), output_hidden_states=True).hidden_states
        block = torch.tensor([text[-1:] + [head.mask_token_id] * (head.block_size - 1)])
        scale = package._draft_value(head.config, "input_embedding_scale", 1.0)
        hidden = head(
            position_ids=torch.arange(len(text) - 1 + head.block_size)[None],
            noise_embedding=package._raw_input_embeddings(model, block, scale),
            target_hidden=package.extract_context_feature(states, head.target_layer_ids),
        )
        return head.compute_logits(hidden, model.lm_head)[0, len(drafted) + 1]

    return logits


class Reference:
    """The methods that neither library has, and the variants of EAGLE-3 that speculators lacks."""

    def __init__(self, folder, model):
        config, tensors = heads.load(folder)
        self.model, self.tensors = model, _with_tables(tensors, model)
        self.config = config | config.get("transformer_layer_config", {})

    def medusa(self, text, drafted):
        x, k = self.final_states(text[:-1])[-1], len(drafted)
        for block in range(self.config["medusa_num_layers"]):
            x = x + functional.silu(self.linear(f"{k}.{block}.linear", x))
        return self.linear(f"{k}.{block + 1}", x)

    def eagle(self, text, drafted):
        states = self.final_states(text[:-1])
        for depth in range(len(drafted) + 1):
            x = self.linear("fc", torch.cat([self.embed(text[1:] + drafted[:depth]), states], 1))
            for index, prefix in enumerate(self.layers()):
                inputs = self.norm(f"{prefix}input_layernorm", x) if index else x
                x = self.mlp(prefix, x + self.attention(prefix, inputs))
            states = torch.cat([states, x[-1:]])
        is_own = "d2t" in self.tensors
        scaling = 1 if is_own else getattr(self.model.config, "logits_scaling", 1)
        return self.linear("lm_head", x[-1]) / scaling

    def eagle3(self, text, drafted):
        taps = self.config["eagle_aux_hidden_state_layer_ids"]
        states = self.linear("fc", joined(self.model, text[:-1], taps)[0])
        for depth in range(len(drafted) + 1):
            x, tokens = states, self.embed(text[1:] + drafted[:depth])
            for prefix in self.layers():
                normed = self.norm(f"{prefix}input_layernorm", tokens)
                both = torch.cat([normed, self.norm(f"{prefix}hidden_norm", x)], 1)
                x = self.mlp(prefix, x + self.attention(prefix, both))
            states = torch.cat([states, x[-1:]])
        return self.linear("lm_head", self.norm("norm", x[-1]))

    def kangaroo(self, text, drafted, adapter="", field="exit_layer"):
        x = streams(self.model, text + drafted)[self.config[field]][0]
        for prefix in self.layers(adapter):
            x = x + self.attention(prefix, self.norm(f"{prefix}input_layernorm", x))
        return self.linear("lm_head", self.norm(f"{adapter}norm", x[-1]))

    def cats(self, text, drafted):
        return self.kangaroo(text, drafted, "drafter.")

    def cats_verifier(self, text, drafted):
        return self.kangaroo(text, drafted, "verifier.", "verifier_layer")

    def layers(self, prefix=""):
        return [f"{prefix}layers.{index}." for index in range(self.config["num_hidden_layers"])]

    def final_states(self, tokens):
        return self.model(torch.tensor([tokens]), output_hidden_states=True).hidden_states[-1][0]

    def embed(self, tokens):
        return self.tensors["embed_tokens.weight"][tokens]

    def linear(self, module, x):
        weight, bias = self.tensors[f"{module}.weight"], self.tensors.get(f"{module}.bias")
        return functional.linear(x, weight, bias)

    def norm(self, module, x):
        gain = self.tensors[f"{module}.weight"]
        return functional.rms_norm(x, gain.shape, gain, self.config["rms_norm_eps"])

    def mlp(self, prefix, x):
        normed = self.norm(f"{prefix}post_attention_layernorm", x)
        gate, up = (self.linear(f"{prefix}mlp.{name}_proj", normed) for name in ("gate", "up"))
        return x + self.linear(f"{prefix}mlp.down_proj", functional.silu(gate) * up)

    def attention(self, prefix, x):
        config, positions = self.config, torch.arange(len(x))
        q, k, v = (
            self.linear(f"{prefix}self_attn.{letter}_proj", x)
            .view(1, len(x), -1, config["head_dim"])
            .transpose(1, 2)
            for letter in "qkv"
        )
        if f"{prefix}self_attn.q_norm.weight" in self.tensors:
            q, k = (
                self.norm(f"{prefix}self_attn.q_norm", q),
                self.norm(f"{prefix}self_attn.k_norm", k),
            )
        names = "head_dim", "rope_theta", "rope_scaling", "max_position_embeddings"
        rope = transformers.LlamaConfig(**{name: config[name] for name in names if name in config})
        angles = modeling_llama.LlamaRotaryEmbedding(rope)(x, positions[None])
        q, k = modeling_llama.apply_rotary_pos_emb(q, k, *angles)
        distances = positions[:, None] - positions
        visible = (distances >= 0) & (distances < config.get("sliding_window", len(x)))
        mixed = functional.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)
        return self.linear(f"{prefix}self_attn.o_proj", mixed[0].transpose(0, 1).flatten(1))
