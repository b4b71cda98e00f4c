"""Our model-written dialogues, in the tokens of a new bundle."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edgespec.bundle import manifest as names
from edgespec.bundle.manifest import Manifest
from edgespec.drafters.transcript import Transcript
from edgespec.errors import PromptError
from edgespec.text.prompt import PromptEncoder
from edgespec.text.tokenizer import Tokenizer
from edgespec.tree import TOP_K, Predictions

#: `python -m benchmarks.write_dialogues` writes it.
DIALOGUES = Path(__file__).with_name("dialogues.jsonl")
#: What its questions are made from.
PATTERNS = Path(__file__).with_name("dialogue_patterns.json")

# With a tokenizer that splits English finely, the table would otherwise outgrow 20 MB.
_MOST_ANSWER_TOKENS = 170_000
_CHANCE_OF_WRITTEN = 0.5


@dataclass(frozen=True)
class Dialogue:
    tokens: list[int]
    prompt_tokens: int

    def as_written(self) -> Transcript:
        """Each next token stands in for the model's prediction."""
        ids = np.repeat(np.array(self.tokens[1:], np.int32)[:, None], TOP_K, axis=1)
        probabilities = np.zeros(ids.shape, np.float32)
        probabilities[:, 0] = _CHANCE_OF_WRITTEN
        return Transcript(self.tokens[:-1], self.prompt_tokens, Predictions(ids, probabilities))


def read_dialogues(folder: Path, manifest: Manifest, context: int) -> list[Dialogue]:
    """Shuffled, so that any first part is a fair sample."""
    path = folder / names.TEMPLATE_FILE
    template = path.read_text("utf-8") if path.exists() else None
    definition = (folder / names.TOKENIZER_FILE).read_text("utf-8")
    tokenizer = Tokenizer(definition, manifest.end_ids, template or "")
    encoder = PromptEncoder(tokenizer, template, manifest.special_tokens, context)
    lines = DIALOGUES.read_bytes().splitlines()
    random.Random(0).shuffle(lines)
    dialogues, answer_tokens = [], 0
    for question, answer in map(json.loads, lines):
        try:
            prompt = encoder.encode(question)
        except PromptError:  # a model without a template that works continues plain text
            prompt = encoder.encode(f"{question}\n", raw=True)
        tokens = prompt + tokenizer.encode_continuation(answer)
        tokens = [token for token in tokens if token < manifest.sizes.vocab_size][:context] or [0]
        dialogues.append(Dialogue(tokens, max(1, min(len(prompt), len(tokens)))))
        answer_tokens += 1 + len(tokens) - dialogues[-1].prompt_tokens
        if answer_tokens >= _MOST_ANSWER_TOKENS:
            break
    return dialogues
