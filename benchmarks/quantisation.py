"""What each bundle loses against transformers, as the cpu backend really computes it.

As in llama.cpp's perplexity tool, the text is cut into chunks of 512 tokens, and the second half of
each is scored.
"""

import argparse
import contextlib
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import transformers

from edgespec.backends.cache import open_backend
from edgespec.backends.cpu.build import CpuBuilder
from edgespec.bundle.manifest import WEIGHTS_FILE
from edgespec.bundle.reader import Bundle
from edgespec.bundle.tensors import Floats
from edgespec.device.host import default_threads
from edgespec.tree import MAX_TREE_ROWS, Tree
from edgespec_export import export_bundle
from edgespec_export.builder import Builder
from edgespec_export.config import parse_config
from edgespec_export.finding import find_model
from edgespec_export.original import OriginalModel
from edgespec_export.quality import compare

_CHUNK = 512
_SCORED = _CHUNK // 2


def backend_logits(bundle: Bundle, chunks: list[list[int]]) -> Floats:
    backend = open_backend(CpuBuilder(default_threads()), bundle, context=_CHUNK)
    rows = []
    with contextlib.closing(backend):
        for chunk in chunks:
            backend.rewind(0)
            backend.append(chunk[:-_SCORED])
            for start in range(_CHUNK - _SCORED, _CHUNK, MAX_TREE_ROWS):
                backend.verify(Tree.chain(chunk[start : start + MAX_TREE_ROWS]))
                rows += [backend.logits(row) for row in range(MAX_TREE_ROWS)]
                backend.keep(range(MAX_TREE_ROWS))
    return np.stack(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Hub id or a checkpoint's folder")
    parser.add_argument("text", type=Path)
    parser.add_argument("--chunks", type=int, default=16)
    parser.add_argument("--weights", nargs="+", default=["int8", "int4"])
    parser.add_argument("--bundles", type=Path, nargs="+", help="Score these, and export none.")
    parser.add_argument("--bits", type=float, nargs="+", default=[], help="Budgets for int4.")
    parser.add_argument("--without-smoothing", action="store_true", help="Also int8 without it.")
    arguments = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    tokens = tokenizer.encode(arguments.text.read_text("utf-8-sig"), verbose=False)
    count = min(arguments.chunks, len(tokens) // _CHUNK)
    if count < 1:
        parser.error(f"the text needs at least {_CHUNK} tokens")
    chunks = [tokens[i * _CHUNK : (i + 1) * _CHUNK] for i in range(count)]
    source = find_model(arguments.model, None, None)
    family, config = parse_config(source.fields)
    original = OriginalModel(family.load_original, config, source.open_weights(config))
    expected = np.concatenate([original.logits(chunk)[-_SCORED:].copy() for chunk in chunks])

    def report(name: str, bundle: Bundle) -> None:
        logits = backend_logits(bundle, chunks)
        quality = compare(expected[:, : logits.shape[1]], logits)
        print(
            f"{name}: {bundle.manifest.files[WEIGHTS_FILE].bytes / 1e6:.1f} MB, KL "
            f"{quality.kl_divergence:.4f}, top-1 {quality.top1_agreement:.1%}, "
            f"{quality.tokens} tokens",
            flush=True,
        )

    for path in arguments.bundles or ():
        report(path.name, Bundle(path))

    def export_and_report(name: str, weights: str, bits: float | None = None) -> None:
        with (
            tempfile.TemporaryDirectory() as folder,
            mock.patch.dict("os.environ", XDG_CACHE_HOME=folder),
        ):
            export_bundle(arguments.model, Path(folder, "bundle"), weights, bits=bits)
            report(name, Bundle(Path(folder, "bundle")))

    for weights in [] if arguments.bundles else arguments.weights:
        export_and_report(weights, weights)
    for bits in arguments.bits:
        export_and_report(f"{bits:g} bits", "int4", bits)
    if arguments.without_smoothing:
        with mock.patch.object(Builder, "smooth"):
            export_and_report("int8 without SmoothQuant", "int8")


if __name__ == "__main__":
    main()
