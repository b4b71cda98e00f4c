from pathlib import Path
from typing import Annotated

import typer

from edgespec.cli.output import emit
from edgespec.device.host import require_memory
from edgespec.drafters import stored
from edgespec.drafters.datastore import Datastore
from edgespec.errors import DataError
from edgespec.files import format_bytes, read_text
from edgespec.opening import open_bundle, open_tokenizer

# At the peak of sorting, or of tokenising a piece.
_BYTES_PER_CHARACTER = 40
_PIECE_LINES = 2000


def datastore(
    bundle: Annotated[str, typer.Argument(metavar="BUNDLE", help="Whose tokenizer to use.")],
    texts: Annotated[list[Path], typer.Argument(metavar="TEXT...", help="Text files to index.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="The file to write.")
    ],
) -> None:
    """Index your own text, for the drafters rest, sam and sam-recycling."""
    stored.check_replaceable(output, stored.DATASTORE)
    opened = open_bundle(bundle)
    tokenizer, vocab_size = open_tokenizer(opened), opened.manifest.sizes.vocab_size
    contents = [read_text(path).strip() for path in texts]
    needed = _BYTES_PER_CHARACTER * sum(map(len, contents))
    require_memory(needed, "These texts and their index", "index less text")
    documents = []
    for lines in (content.splitlines(keepends=True) for content in contents if content):
        for start in range(0, len(lines), _PIECE_LINES):
            tokens = tokenizer.encode("".join(lines[start : start + _PIECE_LINES]))
            documents.append([token for token in tokens if token < vocab_size])
    if not any(documents):
        raise DataError(f"{texts[0]} has no text; give files with the text to index.")
    stored.write_datastore(output, tokenizer.fingerprint, Datastore.of(documents))
    emit(f"{output}: {sum(map(len, documents))} tokens, {format_bytes(output.stat().st_size)}")
