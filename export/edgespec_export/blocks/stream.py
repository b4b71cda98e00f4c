"""The two ends of the residual stream: the embedding and the head."""

from dataclasses import dataclass, replace

from edgespec.bundle.manifest import UNSCALED, Scales
from edgespec.bundle.ops import Embed, Head
from edgespec.bundle.tensors import Matrix
from edgespec_export.builder import Builder
from edgespec_export.parts import Part
from edgespec_export.refusals import require_factor

_HEAD = "lm_head.weight"


@dataclass(frozen=True)
class Stream:
    value: str
    #: For the norms that read it.
    epsilon: float
    #: The embedding and its factor, if the head shares it.
    tied: tuple[Matrix, float] | None

    def at(self, value: str) -> "Stream":
        return replace(self, value=value)


def embed(model: Builder, scale: float = 1.0, branch_scale: float = 1.0) -> Stream:
    """`branch_scale` multiplies what each layer adds.

    The graph's stream is the model's over `branch_scale`, which only a norm's epsilon notices.
    Scaling each branch's weights instead would push their fp16 scales into the subnormals.
    """
    source, is_tied = f"{model.prefix}embed_tokens.weight", model.config.tie_word_embeddings
    model.explain(_HEAD, "tie_word_embeddings")
    # A checkpoint stores either of a tied pair, or both. If those differ, they are not tied.
    if is_tied and model.has(_HEAD):
        source = source if model.has(source) else _HEAD
        is_tied = model.are_equal(source, _HEAD)
        model.skip(_HEAD)
    table = _table(model, "embedding", source, scale / branch_scale)
    model.add(Embed("embedded", table))
    if (scale, branch_scale) != (1, 1):
        model.blueprint.scales = Scales(branch_scale, scale / branch_scale, logits=1.0)
    epsilon = float(model.config.rms_norm_eps / branch_scale**2)
    return Stream("embedded", epsilon, (table, scale / branch_scale) if is_tied else None)


def head(
    model: Builder, x: Stream, scale: float = 1.0, norm: str = "norm", soft_cap: object = None
) -> None:
    gain = model.gain(model.prefix + norm)
    cap = 0.0 if soft_cap is None else require_factor("final_logit_softcapping", soft_cap)
    gains = model.vector("head.norm", gain.times(scale / (x.tied[1] if x.tied else 1)))
    table = x.tied[0] if x.tied else _table(model, "head", _HEAD, 1.0)
    model.add(Head(x.value, table, gains, x.epsilon, cap))
    if scale != 1:
        model.blueprint.scales = replace(model.blueprint.scales or UNSCALED, logits=scale)


def _table(model: Builder, name: str, source: str, scale: float) -> Matrix:
    rows = Part.whole(source, model.size("vocab_size"), model.hidden).narrow(0, model.vocab_size)
    return model.matrix(name, [rows.times(scale)], "table")
