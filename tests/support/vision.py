"""Tiny vision models with random weights, and what transformers computes from them."""

import functools
import json

import numpy as np
import tokenizers
import torch
import transformers

from tests.support import checkpoints

BORDER = "<fake_token_around_image>"
_TILE_TOKENS = [f"<row_{r}_col_{c}>" for r in range(1, 5) for c in range(1, 5)]
_TOKENS = ["<image>", "<start>", "<end>", "<video>", BORDER, "<global-img>", *_TILE_TOKENS]
IMAGE, START, END, VIDEO = range(checkpoints.VOCAB_SIZE, checkpoints.VOCAB_SIZE + 4)
VOCAB_SIZE = checkpoints.VOCAB_SIZE + len(_TOKENS)

_SIZES = {"hidden_size": 24, "intermediate_size": 40, "initializer_range": 0.2}
_SIGLIP = _SIZES | {"num_hidden_layers": 2, "num_attention_heads": 2}
_HALF = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}


def template(image):
    """Like SmolVLM's first, it leaves out a content that is a string."""
    return (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for part in m.content %}"
        "{% if part.type == 'image' %}" + image + "{% else %}{{ part.text }}{% endif %}"
        "{% endfor %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


class Tiny:
    """`budget` is the most tokens that transformers' processor is to give a picture."""

    text_family: str
    image_in_template: str

    def __init__(self, model_type, text=(), vision=(), **fields):
        torch.manual_seed(0)
        own = checkpoints._FIELDS_OF_FAMILIES.get(self.text_family, {})
        text = checkpoints.SIZES | own | {"vocab_size": VOCAB_SIZE, "pad_token_id": 0} | dict(text)
        config = transformers.AutoConfig.for_model(
            model_type, text_config=text, vision_config=dict(vision), **fields
        )
        self.model = transformers.AutoModelForImageTextToText.from_config(
            config, dtype=torch.float32, experts_implementation="eager"
        ).eval()
        # transformers starts some tensors at zero or one, which would hide a mix-up.
        with torch.no_grad():
            for parameter in self.model.parameters():
                if parameter.ndim == 1 or parameter.std() < 0.05:
                    parameter += (0.3 if parameter.ndim == 1 else 0.15) * torch.randn_like(
                        parameter
                    )
            self.model.lm_head.weight[text["eos_token_id"]] *= 0.01
        self.tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizers.Tokenizer.from_str(checkpoints._byte_level_definition()),
            eos_token="<|im_end|>",
        )
        self.tokenizer.add_tokens(_TOKENS, special_tokens=True)

    def save(self, folder):
        self.model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
        self.processor.save_pretrained(folder)
        own = {"chat_template": template(self.image_in_template)}
        (folder / "chat_template.json").write_text(json.dumps(own))
        return folder

    def render(self, messages):
        """With the pictures of its `image` parts."""
        turns = [
            m if isinstance(m["content"], list) else m | {"content": [{"text": m["content"]}]}
            for m in messages
        ]
        text = self.tokenizer.apply_chat_template(
            turns,
            chat_template=template(self.image_in_template),
            tokenize=False,
            add_generation_prompt=True,
        )
        return text, [part["image"] for m in turns for part in m["content"] if "image" in part]

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def inputs(self, text, pictures, budget):
        """The prompt's ids, and the model's other arguments."""
        raise NotImplementedError

    def token_types(self, ids):
        return {}

    def logprobs(self, messages, answer, budget):
        """The prompt's ids, and a row for each token of the answer."""
        text, pictures = self.render(messages)
        ids, inputs = self.inputs(text, pictures, budget) if pictures else (self.encode(text), {})
        whole = torch.tensor([ids + answer[:-1]])
        with torch.no_grad():
            output = self.model(
                input_ids=whole,
                **inputs,
                **(self.token_types(whole) if pictures else {}),
                use_cache=False,
            )
        return ids, output.logits[0, len(ids) - 1 :].log_softmax(-1).numpy()


class Idefics3(Tiny):
    """A tile has 26 pixels, so its last two lines are in no patch, as in SmolVLM-2.2B."""

    text_family, image_in_template = "llama", "<image>"

    def __init__(self, model_type="idefics3"):
        super().__init__(
            model_type,
            {"model_type": "llama"},
            _SIGLIP | {"image_size": 26, "patch_size": 4},
            image_token_id=IMAGE,
            scale_factor=2,
            pad_token_id=0,
        )
        self.processor = transformers.Idefics3ImageProcessorPil(
            size={"longest_edge": 104},
            max_image_size={"longest_edge": 26},
            image_mean=[0.4, 0.5, 0.6],
            image_std=[0.3, 0.5, 0.4],
        )

    def inputs(self, text, pictures, budget):
        processor = transformers.Idefics3Processor(self.processor, self.tokenizer, image_seq_len=9)
        across = {70: 2}.get(budget, 4)
        found = processor(
            text=text, images=pictures, size={"longest_edge": 26 * across}, return_tensors="pt"
        )
        return found["input_ids"][0].tolist(), {"pixel_values": found["pixel_values"]}


class Qwen(Tiny):
    image_in_template = "<start><image><end>"

    def __init__(self, model_type):
        rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 3, 2]}
        text = {"head_dim": 20, "num_hidden_layers": 3, "rope_parameters": rope}
        vision = _SIZES | {"depth": 3, "num_heads": 2, "patch_size": 4}
        vision["out_hidden_size"] = checkpoints.SIZES["hidden_size"]
        is_deep, self.text_family = model_type == "qwen3_vl", f"{model_type}_text"
        super().__init__(
            model_type,
            text if is_deep else {},
            vision | {"num_position_embeddings": 36, "deepstack_visual_indexes": [0, 1] * is_deep},
            image_token_id=IMAGE,
            video_token_id=VIDEO,
            vision_start_token_id=START,
            vision_end_token_id=END,
        )
        size = {"shortest_edge": 40 * 8**2, "longest_edge": 2**24}
        self.processor = transformers.Qwen2VLImageProcessorPil(patch_size=4, size=size, **_HALF)

    def inputs(self, text, pictures, budget):
        size = {"shortest_edge": 40 * 8**2, "longest_edge": budget * 8**2}
        found = self.processor(pictures, size=size, return_tensors="pt")
        counts = found["image_grid_thw"].prod(1) // 4
        return self.encode(_expanded(text, "<image>", ["<image>" * n for n in counts])), found

    def token_types(self, ids):
        return {"mm_token_type_ids": _image_rows(ids)}


class Gemma3(Tiny):
    """An image is longer than the window."""

    text_family, image_in_template = "gemma3_text", "<start>"

    def __init__(self):
        super().__init__(
            "gemma3",
            vision=_SIGLIP | {"image_size": 54, "patch_size": 3, "vision_use_head": False},
            mm_tokens_per_image=81,
            image_token_index=IMAGE,
            boi_token_index=START,
            eoi_token_index=END,
        )
        self.processor = transformers.Gemma3ImageProcessorPil(size={"height": 54, "width": 54})

    def inputs(self, text, pictures, budget):
        ids = self.encode(text.replace("<start>", f"\n\n<start>{'<image>' * 81}<end>\n\n"))
        return ids, {"pixel_values": self.processor(pictures, return_tensors="pt")["pixel_values"]}

    def token_types(self, ids):
        return {"token_type_ids": _image_rows(ids)}


class Gemma4(Tiny):
    image_in_template = "<image>"

    def __init__(self, size):
        model_type = "gemma4_unified" if size == "12b" else "gemma4"
        mutual = {"use_bidirectional_attention": "vision"}
        text = {
            "e2b": {"vocab_size_per_layer_input": VOCAB_SIZE},
            "12b": mutual,
            "26b": checkpoints.GEMMA4_26B | mutual,
        }[size]
        blocks = _SIGLIP | {"num_key_value_heads": 1 + (size == "e2b"), "head_dim": 8}
        blocks |= {"use_clipped_linears": size == "e2b", "standardize": size == "26b"}
        flat = {"mm_embed_dim": 24, "output_proj_dims": 24, "mm_posemb_size": 280}
        vision = flat if size == "12b" else blocks | {"position_embedding_size": 1500}
        self.text_family, self._is_flat = f"{model_type}_text", size == "12b"
        ids = {"image_token_id": IMAGE, "boi_token_id": START, "eoi_token_id": END}
        super().__init__(model_type, text, vision | {"patch_size": 2}, video_token_id=VIDEO, **ids)
        for name, buffer in self.model.named_buffers():
            if name.endswith(("_min", "_max")):
                buffer.fill_((1 + torch.rand(())) * (1 if name.endswith("_max") else -1))
            elif ".std_" in name:
                buffer.copy_(1 + torch.rand_like(buffer))
        self.processor = transformers.Gemma4ImageProcessorPil(patch_size=2)

    def inputs(self, text, pictures, budget):
        """The 12B's own processor needs torchvision, and joins the same patches afterwards."""
        joined = {"patch_size": 6, "pooling_kernel_size": 1} if self._is_flat else {}
        found = self.processor(pictures, max_soft_tokens=budget, return_tensors="pt", **joined)
        counts = found.pop("num_soft_tokens_per_image")
        spellings = [f"<start>{'<image>' * count}<end>" for count in counts]
        return self.encode(_expanded(text, "<image>", spellings)), found

    def token_types(self, ids):
        """The 12B's `forward` would take Gemma 3's masks, and not those that its class defines."""
        types, empty = {"mm_token_type_ids": _image_rows(ids)}, torch.empty(*ids.shape, 0)
        if not self._is_flat:
            return types
        masks = self.model.create_masks_for_generate(
            self.model.config, empty, None, None, None, **types
        )
        return types | {"attention_mask": masks}


def _expanded(text, placeholder, spellings):
    pieces = text.split(placeholder)
    return "".join(map("".join, zip(pieces, [*spellings, ""], strict=True)))


def _image_rows(ids):
    return (ids == IMAGE).int()


FAMILIES = {
    **{name: functools.partial(Idefics3, name) for name in ("idefics3", "smolvlm")},
    **{name: functools.partial(Qwen, name) for name in ("qwen3_vl", "qwen3_5", "qwen3_5_moe")},
    "gemma3": Gemma3,
    **{f"gemma4-{size}": functools.partial(Gemma4, size) for size in ("e2b", "12b", "26b")},
}


def largest_error(result, expected):
    """Of an answer's log-probabilities."""
    listed = ([(own.token_id, own.logprob), *own.top] for own in result.logprobs)
    pairs = zip(expected, listed, strict=True)
    return np.max([abs(row[token] - found) for row, top in pairs for token, found in top])
