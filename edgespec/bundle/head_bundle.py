"""Opening a draft head, and checking that it is for the target."""

import numpy as np

from edgespec.bundle.graph import Graph
from edgespec.bundle.head_manifest import HEAD_FORMAT_VERSION, HeadManifest, TargetRecord
from edgespec.bundle.known_answer import spread_logits
from edgespec.bundle.manifest import MANIFEST_FILE, WEIGHTS_FILE, Manifest
from edgespec.bundle.reader import CheckedFolder
from edgespec.errors import BundleError, first_line

# Of two models' reference logits. Unrelated ones share little but which tokens are common.
_LEAST_CORRELATION = 0.8


class HeadBundle(CheckedFolder[HeadManifest]):
    kind = "draft head"
    newest_version = HEAD_FORMAT_VERSION
    writers = "`edgespec train` or `edgespec export CHECKPOINT --for BUNDLE`"
    mix_up = "is a whole model and no draft head; pass it as --draft-model"
    telltale = WEIGHTS_FILE

    def _from_json(self, text: bytes) -> HeadManifest:
        return HeadManifest.from_json(text)

    def graph(self, program: str, target: Graph) -> Graph:
        try:
            return self.manifest.design.programs[program].graph(target)
        except ValueError as error:
            raise self.damaged(MANIFEST_FILE, first_line(error)) from error

    def check_is_for(self, target: TargetRecord) -> None:
        own = self.manifest.target
        if difference := _difference(own, target):
            raise BundleError(
                f"The draft head {self.path} was made for {own.model}, and not for {target.model} "
                f"({difference}); use that model, or make a head for this one with "
                "`edgespec train`."
            )


def target_record(manifest: Manifest, tokenizer: str) -> TargetRecord:
    sizes, logits = manifest.sizes, spread_logits(manifest.known_answer)
    return TargetRecord(
        manifest.source.model, tokenizer, sizes.vocab_size, sizes.hidden_size, sizes.layers, logits
    )


def _difference(own: TargetRecord, other: TargetRecord) -> str | None:
    """Another weight format makes none, and a light fine-tune seldom does."""
    if own.hidden_size != other.hidden_size:
        return f"a width of {own.hidden_size}, not {other.hidden_size}"
    if own.layers != other.layers:
        return f"{own.layers} layers, not {other.layers}"
    if (own.tokenizer, own.vocab_size) != (other.tokenizer, other.vocab_size):
        return "the tokenizers differ"
    if list(map(len, own.logits)) != list(map(len, other.logits)):
        return "the reference prompts differ"
    a, b = (np.array(t.logits) - np.mean(t.logits, axis=1, keepdims=True) for t in (own, other))
    is_alike = (a * b).sum() >= _LEAST_CORRELATION * np.linalg.norm(a) * np.linalg.norm(b)
    return None if is_alike else "the weights differ"
