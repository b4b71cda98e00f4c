import functools
import json

import pytest
import transformers

from edgespec.text.prompt import PromptEncoder
from edgespec.text.tokenizer import Tokenizer
from edgespec_export.tokenizer import read_tokenizer
from tests.support import checkpoints, templates
from tests.support.speakers import Speaker


def save_legacy_sentencepiece(folder):
    """Llama 2's tokenizer.json, which puts a space before every piece between control tokens."""
    checkpoints.save_sentencepiece_tokenizer(folder)
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
    (folder / "tokenizer.model").unlink()
    steps = [
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ]
    normalizer = {"type": "Sequence", "normalizers": steps}
    checkpoints.edit_json(folder / "tokenizer.json", normalizer=normalizer, pre_tokenizer=None)
    checkpoints.edit_json(folder / "tokenizer_config.json", tokenizer_class="TokenizersBackend")


def save_with_late_control_tokens(folder):
    """As Qwen's: the control tokens follow the vocabulary, among added tokens that are text."""
    checkpoints.save_byte_level_tokenizer(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<think>"])
    tokenizer.add_tokens(["<|turn|>"], special_tokens=True)
    tokenizer.add_tokens(["</think>"])
    tokenizer.chat_template = checkpoints.CHATML.replace("<|im_start|>", "<|turn|><think>")
    tokenizer.save_pretrained(folder)


KINDS = {
    "byte-level": checkpoints.save_byte_level_tokenizer,
    "late-control-tokens": save_with_late_control_tokens,
    "sentencepiece": checkpoints.save_sentencepiece_tokenizer,
    "legacy-sentencepiece": save_legacy_sentencepiece,
}


class Text:
    """One tokenizer, as transformers has it and as edgespec does."""

    def __init__(self, folder):
        self.source = read_tokenizer(folder, transformers.LlamaConfig())
        self.original = self.source.original
        self.tokenizer = Tokenizer(self.source.definition, template=self.source.chat_template)
        self.encoder = self.encoder_with(self.source.chat_template)
        added = json.loads(self.source.definition)["added_tokens"]
        self.control = {token["content"]: token["id"] for token in added if token["special"]}

    def encoder_with(self, template):
        return PromptEncoder(self.tokenizer, template, self.source.special_tokens, 4096)

    def expected_ids(self, messages, **options):
        return self.original.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=False, **options
        )


@pytest.fixture(scope="module", params=KINDS)
def text(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    KINDS[request.param](folder)
    return Text(folder)


@pytest.fixture(scope="session")
def speaker(tmp_path_factory):
    @functools.cache
    def of(family):
        folder = tmp_path_factory.mktemp("family")
        templates.save_tokenizer(family, folder)
        return Speaker(folder)

    return of
