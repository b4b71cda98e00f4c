"""EAGLE-3, with the norms of EAGLE-3.1, in the layout of the speculators library."""

import torch
from torch.nn import Linear, ModuleDict, ModuleList

from edgespec_export.training.batches import Batch
from edgespec_export.training.head import STARTING_GAIN, Frozen, Guess, Head, evening_gain
from edgespec_export.training.layers import Attention, Mlp

_STEPS = 3


class Eagle3(Head):
    def __init__(self, frozen: Frozen) -> None:
        super().__init__(frozen)
        shape = self.shape
        self._taps = self.taps(shape.layers)
        self.fc_norm = ModuleList(shape.norm() for _ in self._taps).requires_grad_(False)
        self.fc = Linear(len(self._taps) * shape.hidden, shape.hidden, bias=False)
        layer = {
            "input_layernorm": shape.norm(),
            "hidden_norm": shape.norm(),
            "self_attn": Attention(shape, 2 * shape.hidden),
            "post_attention_layernorm": shape.norm(),
            "mlp": Mlp(shape),
        }
        self.layers = ModuleList([ModuleDict(layer)])
        self.norm = shape.norm()

    @staticmethod
    def taps(layers: int) -> tuple[int, ...]:
        usual = 2, layers // 2, layers - 3
        return usual if usual[0] < usual[1] < usual[2] else tuple(sorted({0, layers // 2, layers}))

    def adapt(self, sample: Batch) -> None:
        inputs = [*sample.states.values(), self.frozen.embedding[sample.tokens]]
        for norm, rows in zip([*self.fc_norm, self.layers[0].input_layernorm], inputs, strict=True):
            norm.weight.copy_(evening_gain(self.shape.normalised(sample.parted(rows)[1])))
        self.norm.weight.copy_(STARTING_GAIN * self.frozen.final_gain)

    def forward(self, batch: Batch) -> list[Guess]:
        layer = self.layers[0]
        taps = [norm(batch.states[tap]) for norm, tap in zip(self.fc_norm, self._taps, strict=True)]
        of_prompts, states = batch.parted(self.fc(torch.cat(taps, 1)).float())
        asked, tokens = batch.parted(layer.input_layernorm(self.frozen.embedding[batch.tokens]))
        past = layer.self_attn.begin(torch.cat([asked, layer.hidden_norm(of_prompts)], 1), batch)
        guesses = []
        for depth in range(_STEPS):
            both = torch.cat([tokens, layer.hidden_norm(states)], 1)
            states = states + layer.self_attn(both, batch, past)
            states = self.norm(states + layer.mlp(layer.post_attention_layernorm(states)))
            guesses.append(Guess(states, depth))
            states = states.roll(1, 0)
        return guesses

    def tensors(self) -> dict[str, torch.Tensor]:
        ids = self.frozen.vocabulary
        mask = ids.new_zeros(self.shape.vocab_size, dtype=torch.bool).index_fill(0, ids, True)
        return super().tensors() | {"t2d": mask}

    def config(self) -> dict[str, object]:
        return {
            "architectures": ["Eagle3DraftModel"],
            "speculators_model_type": "eagle3",
            "speculators_config": {
                "algorithm": "eagle3",
                "default_proposal_method": "greedy",
                "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": _STEPS}],
                "verifier": {"name_or_path": None, "architectures": []},
            },
            "transformer_layer_config": self.shape.llama_config(),
            "draft_vocab_size": len(self.frozen.vocabulary),
            "eagle_aux_hidden_state_layer_ids": list(self._taps),
            "norm_before_residual": False,
            "fc_norm": True,
            "norm_output": True,
            "tie_word_embeddings": False,
        }
