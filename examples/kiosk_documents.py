"""A kiosk that answers from a folder of text files, and says where it looked.

python examples/kiosk_documents.py BUNDLE EMBEDDING_BUNDLE FOLDER
"""

import contextlib
import re
import sys
import textwrap
from pathlib import Path

import numpy as np

import edgespec

# Short enough for an embedding model, and for a few to fit a small context.
PASSAGE_CHARACTERS = 600
PASSAGES_PER_ANSWER = 3
INSTRUCTIONS = "Answer in one or two sentences, from the notes. If they do not say, say so."


def read_text(path: Path) -> str:
    is_utf16 = path.read_bytes()[:2] in (b"\xff\xfe", b"\xfe\xff")
    with contextlib.suppress(UnicodeError):
        if "\0" not in (text := path.read_text("utf-16" if is_utf16 else "utf-8-sig")):
            return text
    raise SystemExit(f"{path} is not in UTF-8; save it in that encoding.")


def read_passages(folder: Path) -> list[tuple[str, str]]:
    """Each paragraph, or a part of a long one, with the name of its file."""
    passages = []
    for path in sorted(folder.rglob("[!.]*")):
        if path.suffix.lower() in (".txt", ".md") and path.is_file():
            for paragraph in re.split(r"\n\s*\n", read_text(path)):
                parts = textwrap.wrap(" ".join(paragraph.split()), PASSAGE_CHARACTERS)
                passages += [(str(path.relative_to(folder)), part) for part in parts]
    return passages


class Kiosk:
    def __init__(self, model: edgespec.Model, folder: Path) -> None:
        self.model, self.passages = model, read_passages(folder)
        if not self.passages:
            raise SystemExit(f"{folder} has no text; give a folder of .txt or .md files.")
        vectors = model.embed([text for _, text in self.passages], truncate=True)
        self.vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    def find(self, question: str) -> list[tuple[str, str]]:
        """The closest passages, best first."""
        closeness = (self.vectors * self.model.embed(question, truncate=True)).sum(axis=1)
        return [self.passages[index] for index in np.argsort(-closeness)[:PASSAGES_PER_ANSWER]]

    def answer(self, question: str) -> tuple[str, list[str]]:
        """The answer, and the files that it was given."""
        found = self.find(question)
        notes = "\n\n".join(text for _, text in reversed(found))
        prompt = f"Notes:\n\n{notes}\n\nQuestion: {question}"
        result = self.model.generate(prompt, system=INSTRUCTIONS, temperature=0, max_tokens=100)
        return result.text, list(dict.fromkeys(name for name, _ in found))


if __name__ == "__main__":
    if len(sys.argv) != 4:
        raise SystemExit(__doc__)
    with edgespec.load(sys.argv[1], embedding_bundle=sys.argv[2]) as loaded:
        kiosk = Kiosk(loaded, Path(sys.argv[3]))
        print("Ask a question, or press Ctrl-D to end.", file=sys.stderr)
        for line in filter(None, map(str.strip, sys.stdin)):
            text, files = kiosk.answer(line)
            print(f"{text}\n(from {', '.join(files)})", flush=True)
