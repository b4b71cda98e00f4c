"""Streams one answer with the default drafter, and compares its speed with plain decoding's."""

import sys
from pathlib import Path

import edgespec

_PROMPT = "Write a Python class for a robot arm, with methods that get and set each of its joints."
_NEW_TOKENS = 256


def main(bundle: Path) -> None:
    with edgespec.load(bundle) as model, edgespec.load(bundle, drafter="none") as plain:
        print(f"{model}\n\n> {_PROMPT}\n")
        for chunk in model.stream(_PROMPT, max_tokens=_NEW_TOKENS, temperature=0):
            print(chunk.text, end="", flush=True)
        fast, slow = chunk.result, plain.generate(_PROMPT, max_tokens=_NEW_TOKENS, temperature=0)
    assert fast is not None
    if fast.token_ids != slow.token_ids:
        sys.exit("\nThe two answers differ, which is a bug; please report it.")
    print(f"\n\nThe same {fast.new_tokens} tokens, in two ways:")
    for name, result in (("drafted", fast), ("plain", slow)):
        speed, accepted = result.decode_tokens_per_s, result.mean_accepted
        print(f"  {name:>7}: {speed:6.1f} tokens/s, {accepted:.2f} tokens per step")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
