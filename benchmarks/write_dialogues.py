"""Writes the dialogues from which export makes a prior: a model answers patterned questions."""

import argparse
import json
import random
import string
from pathlib import Path

import edgespec
from edgespec.priming.dialogues import DIALOGUES, PATTERNS

# Questions dealt from each set of patterns.
_COUNTS = 560, 1060
_ANSWER_TOKENS = 120
# Greedy answers repeat themselves, and so would teach fewer contexts.
_TEMPERATURE = 0.5


def questions() -> list[str]:
    sets = zip(json.loads(PATTERNS.read_bytes()), _COUNTS, strict=True)
    return list(dict.fromkeys(q for choices, count in sets for q in _dealt(choices, count)))


def _dealt(choices: dict[str, list[str]], count: int) -> list[str]:
    """Patterns and words are dealt like cards, so that any first part of the list is varied."""
    chance = random.Random(0)
    decks: dict[str, list[str]] = {}

    def deal(kind: str) -> str:
        if kind == "n":
            return str(chance.randint(2, chance.choice([9, 30, 90])))
        if not decks.get(kind):
            decks[kind] = chance.sample(choices[kind], len(choices[kind]))
        pieces = string.Formatter().parse(decks[kind].pop())
        return "".join(text + (deal(name) if name else "") for text, name, _, _ in pieces)

    return [deal("question") for _ in range(count)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--output", type=Path, default=DIALOGUES, help="Is continued.")
    arguments = parser.parse_args()
    arguments.output.touch()
    done = len(arguments.output.read_bytes().splitlines())
    with (
        edgespec.load(arguments.bundle, record=False) as model,
        arguments.output.open("a", encoding="utf-8", buffering=1) as file,
    ):
        for seed, question in enumerate(questions()[done:], done):
            answer = model.generate(
                question, max_tokens=_ANSWER_TOKENS, temperature=_TEMPERATURE, seed=seed
            )
            print(json.dumps([question, answer.text], ensure_ascii=False), file=file)


if __name__ == "__main__":
    main()
