"""What each bundle loses against transformers, as the cpu backend really computes it.

As in llama.cpp's perplexity tool, the text is cut into chunks of 512 tokens, and the second half of
each is scored. With --alternatives, other schemes are scored too.
"""

import argparse
import contextlib
import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers

from edgespec.backends.cache import open_backend
from edgespec.backends.cpu.build import CpuBuilder
from edgespec.bundle.manifest import WEIGHTS_FILE
from edgespec.bundle.reader import Bundle
from edgespec.bundle.tensors import Floats
from edgespec.device.host import default_threads
from edgespec.tree import MAX_TREE_ROWS, Tree
from edgespec_export import export_bundle, quantise
from edgespec_export.builder import Builder
from edgespec_export.original import OriginalModel
from edgespec_export.quality import compare

_CHUNK = 512
_SCORED = _CHUNK // 2


def _fit_symmetric(groups: torch.Tensor, _: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """No offset of its own, and no search: the largest weight becomes -8."""
    extreme = groups.gather(-1, groups.abs().argmax(-1, keepdim=True))
    scales = (extreme / -8).half().float()
    return scales, -8 * scales


def _alternatives() -> Iterator[tuple[str, str, list[Any]]]:
    """A weight format, a name, and patches to the exporter."""
    patch = functools.partial(mock.patch.object, quantise)
    groups_of = {
        size: mock.patch.multiple(
            quantise,
            INT4=quantise.Scheme(4, size),
            gate_and_up_group_size=mock.Mock(return_value=size),
        )
        for size in (32, 128)
    }
    uncalibrated = mock.patch.object(OriginalModel, "input_squares", return_value={})
    yield "int8", "without SmoothQuant", [mock.patch.object(Builder, "smooth")]
    yield "int4", "symmetric, groups of 32", [groups_of[32], patch("_fit_int4", _fit_symmetric)]
    yield "int4", "affine, groups of 64, uncalibrated", [uncalibrated]
    yield "int4", "affine, groups of 32", [groups_of[32]]
    yield "int4", "affine, groups of 128", [groups_of[128]]
    yield "int4", "affine, groups of 64, table too", [patch("INT8", quantise.INT4)]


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
    parser.add_argument("--alternatives", action="store_true")
    arguments = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    tokens = tokenizer.encode(arguments.text.read_text("utf-8-sig"), verbose=False)
    count = min(arguments.chunks, len(tokens) // _CHUNK)
    if count < 1:
        parser.error(f"the text needs at least {_CHUNK} tokens")
    chunks = [tokens[i * _CHUNK : (i + 1) * _CHUNK] for i in range(count)]
    original = transformers.AutoModelForCausalLM.from_pretrained(
        arguments.model, dtype=torch.float32
    )
    with torch.no_grad():
        outputs = [original(torch.tensor([c]), logits_to_keep=_SCORED).logits[0] for c in chunks]
    expected = torch.cat(outputs).numpy()

    del original, outputs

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
    formats = [] if arguments.bundles else arguments.weights
    cases: list[tuple[str, str, list[Any]]] = [(name, name, []) for name in formats]
    if arguments.alternatives:
        cases += [(f"{w}, {name}", w, patches) for w, name, patches in _alternatives()]
    for name, weights, patches in cases:
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
            for patch in (*patches, mock.patch.dict("os.environ", XDG_CACHE_HOME=folder)):
                stack.enter_context(patch)
            export_bundle(arguments.model, Path(folder, "bundle"), weights)
            report(name, Bundle(Path(folder, "bundle")))


if __name__ == "__main__":
    main()
