import re
from pathlib import Path
from typing import Annotated

import typer

from edgespec.cli.output import emit
from edgespec.device.host import available_memory, require_memory
from edgespec.drafters import stored
from edgespec.drafters.datastore import Datastore
from edgespec.errors import DataError
from edgespec.opening import open_bundle, open_tokenizer
from edgespec.storage.disk import format_bytes
from edgespec.storage.text import read_text

# At the peak of sorting, or of tokenising a piece.
_BYTES_PER_CHARACTER = 40
# Tokenising takes about 200 bytes per character, so it goes by pieces. One ends with the text, or
# else with a line, or else before a space.
_PIECE = re.compile(r"(?s).{1,100000}\Z|.{50000,100000}\n|.{50000,100000}(?= )|.{100000}")


def datastore(
    bundle: Annotated[str, typer.Argument(metavar="BUNDLE", help="Whose tokenizer to use.")],
    texts: Annotated[list[Path], typer.Argument(metavar="TEXT", help="Text files to index.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="The file to write.")
    ],
) -> None:
    """Index your own text, for the drafters rest, sam and sam-recycling."""
    stored.check_replaceable(output, stored.DATASTORE)
    opened = open_bundle(bundle)
    tokenizer, vocab_size = open_tokenizer(opened), opened.manifest.sizes.vocab_size
    # No encoding takes more than four bytes for a character.
    most_bytes = 4 * available_memory() // _BYTES_PER_CHARACTER
    contents = [read_text(path, most_bytes).strip() for path in texts]
    needed = _BYTES_PER_CHARACTER * sum(map(len, contents))
    require_memory(needed, "These texts and their index", "index less text")
    documents = []
    for content in contents:
        for piece in _PIECE.finditer(content):
            documents.append([token for token in tokenizer.encode(piece[0]) if token < vocab_size])
    if not any(documents):
        raise DataError(f"{texts[0]} has no text; give files with the text to index.")
    stored.write_datastore(output, tokenizer.fingerprint, Datastore.of(documents))
    emit(f"{output}: {sum(map(len, documents))} tokens, {format_bytes(output.stat().st_size)}")
