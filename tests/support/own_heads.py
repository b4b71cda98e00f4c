"""Qwen3.5's MTP head and Gemma 4's assistant with random weights, and oracles for both."""

import copy

import safetensors.torch
import torch
import transformers
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5RMSNorm

from edgespec.head_import import import_head
from tests.support import checkpoints

#: For each method, a family that comes with it.
FAMILIES = {"mtp": "qwen3_5_moe_text", "assistant": "gemma4_text"}


class Mtp(torch.nn.Module):
    """transformers has no such class, so this is put together from its layers."""

    def __init__(self, target):
        super().__init__()
        config = copy.deepcopy(target.config)
        config.num_hidden_layers, config.layer_types = 1, ["full_attention"]
        stack, hidden = type(target.model)(config), config.hidden_size
        self.config, self.layers, self.norm = config, stack.layers, stack.norm
        self.fc = torch.nn.Linear(2 * hidden, hidden, bias=False)
        self.pre_fc_norm_embedding = Qwen3_5RMSNorm(hidden, config.rms_norm_eps)
        self.pre_fc_norm_hidden = Qwen3_5RMSNorm(hidden, config.rms_norm_eps)
        checkpoints.randomise_vectors(self)
        # In a list, so that their weights are not counted as this module's.
        self._borrowed = [target, stack]

    def forward(self, text, drafted):
        """The logits after the text and the drafted tokens."""
        target, stack = self._borrowed
        tokens = torch.tensor([text[1:] + drafted])
        states = target.model(torch.tensor([text[:-1]])).last_hidden_state
        for _ in range(len(drafted) + 1):
            embedded = target.model.embed_tokens(tokens[:, : states.shape[1]])
            pair = [self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(states)]
            output = stack(inputs_embeds=self.fc(torch.cat(pair, -1))).last_hidden_state
            states = torch.cat([states, output[:, -1:]], 1)
        return target.lm_head(states[0, -1])


def save_with_mtp(folder, model, mtp):
    """`model` may be the multimodal form."""
    path = checkpoints.save(folder, model) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in safetensors.torch.load_file(path).items()}
    safetensors.torch.save_file(
        tensors | {f"mtp.{name}": tensor for name, tensor in mtp.state_dict().items()}, path
    )
    text = model.config.get_text_config().to_dict() | {"mtp_num_hidden_layers": 1}
    is_nested = hasattr(model.config, "text_config")
    checkpoints.edit_json(
        folder / "config.json",
        **{"text_config": text} if is_nested else {"mtp_num_hidden_layers": 1},
    )
    return folder


@torch.no_grad()
def model_with_good_mtp(**fields):
    """Its layers add little to the embedding, so a head that passes that on mostly agrees."""
    model = checkpoints.random_model("qwen3_5_text", **fields)
    mtp, hidden = Mtp(model), model.config.hidden_size
    for name, parameter in [*model.named_parameters(), *mtp.named_parameters()]:
        if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight")):
            parameter *= 0.005
    mtp.fc.weight.copy_(torch.eye(hidden, 2 * hidden))
    mtp.pre_fc_norm_embedding.weight.zero_()
    mtp.norm.weight.copy_(model.model.norm.weight)
    return model, mtp


def random_assistant(target, **fields):
    text = target.config.get_text_config()
    family = text.model_type
    full, sliding = (text.per_layer_config[k] for k in (-1, "sliding_attention"))
    sizes = {
        "hidden_size": 40,
        "intermediate_size": 56,
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
        "num_attention_heads": 4,
        "vocab_size": text.vocab_size,
        "attention_k_eq_v": text.attention_k_eq_v,
        "num_key_value_heads": sliding.num_key_value_heads,
        "num_global_key_value_heads": full.num_key_value_heads,
        "num_kv_shared_layers": 3,
        "use_double_wide_mlp": False,
    }
    if family == "gemma4_text":
        sizes |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    config = transformers.AutoConfig.for_model(
        family.replace("_text", "_assistant"),
        text_config=checkpoints.config_of(family, **sizes),
        **{"backbone_hidden_size": text.hidden_size} | fields,
    )
    torch.manual_seed(1)
    assistant = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    checkpoints.randomise_vectors(assistant)
    for name, parameter in assistant.named_parameters():
        if not name.startswith("model."):
            parameter.data.normal_(0, 0.15)
    if config.use_ordered_embeddings:
        assistant.masked_embedding.token_ordering.copy_(torch.randperm(sizes["vocab_size"]))
    return assistant


def assistant_logits(target, assistant, text, drafted):
    """As transformers' candidate generator calls it. Tokens that it rules out get -inf."""
    seen = target.model(torch.tensor([text[:-1]]), return_shared_kv_states=True, use_cache=False)
    caches, state = dict(seen.shared_kv_states), seen.last_hidden_state[:, -1:]
    # What is left of them in the target's cache after a step.
    window = target.config.sliding_window
    caches["sliding_attention"] = tuple(kv[:, :, -window:] for kv in caches["sliding_attention"])
    for token in [text[-1], *drafted]:
        output = assistant(
            inputs_embeds=torch.cat(
                [target.model.embed_tokens(torch.tensor([[token]])), state], -1
            ),
            position_ids=torch.tensor([[len(text) - 1]]),
            shared_kv_states=caches,
        )
        logits, state = output.logits[0, 0], output.last_hidden_state
    if assistant.config.use_ordered_embeddings:
        return logits.masked_fill(logits == logits.min(), -torch.inf)
    return logits


def random_head(folder, model, bundle):
    """For a `bundle` of this `model`, which may be the multimodal form."""
    text = model.config.get_text_config()
    if text.model_type.startswith("gemma4"):
        random_assistant(model).save_pretrained(folder / "checkpoint")
    else:
        alone = transformers.AutoModelForCausalLM.from_config(text, dtype=torch.float32)
        save_with_mtp(folder / "checkpoint", model, Mtp(alone))
    import_head(str(folder / "checkpoint"), bundle, folder / "head", trusted=True)
    return folder / "head"
