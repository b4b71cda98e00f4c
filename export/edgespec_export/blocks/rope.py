"""Rotary position embeddings. Every variant becomes a table of frequencies and an order of rows."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from edgespec.bundle.tensors import Tensor
from edgespec.errors import ExportError
from edgespec_export.blocks.heads import heads_of
from edgespec_export.builder import Builder
from edgespec_export.parts import Part
from edgespec_export.refusals import refusal

logger = logging.getLogger("edgespec.export")

_FIELD = "rope_scaling (rope_parameters)"
_TRAINED = "original_max_position_embeddings"
# Its square still fits float32.
_LARGEST = 1e19
_NEEDED = {
    "default": (),
    "linear": ("factor",),
    "proportional": (),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", _TRAINED),
    "yarn": (_TRAINED,),
    "longrope": ("short_factor", "long_factor", _TRAINED),
}
_OPTIONAL = {
    "proportional": ("factor",),
    "yarn": ("factor", "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim"),
    "longrope": ("factor", "attention_factor"),
}
# Checkpoints have these, and they take any value.
_FREE = {"yarn": ("truncate", "finetuned")}


@dataclass(frozen=True)
class Rope:
    frequencies: Tensor
    #: The first dimensions of a head, which turn.
    turned: int
    #: Of sine and cosine.
    amplitude: float = 1.0

    @property
    def score_factor(self) -> float:
        return 1.0 if self._kept else self.amplitude**2

    def arrange(self, part: Part, scaled: bool = False) -> list[Part]:
        """The kernels pair dimensions half a head apart, so a partly turned head is reordered.

        Only its turned rows carry the amplitude, and only if they are `scaled`.
        """
        if not self._kept:
            return [part]
        half, rest, runs = self.turned // 2, self._kept // 2, []
        factor = self.amplitude**2 if scaled else 1
        for start in range(0, len(part.rows), 2 * (half + rest)):
            a, b, c, d = part.narrow(start, 2 * (half + rest)).split(half, half, rest, rest)
            runs += [a.times(factor), c, b.times(factor), d]
        return runs

    @property
    def _kept(self) -> int:
        return 2 * self.frequencies.shape[0] - self.turned


def rope(
    model: Builder,
    may_be_partial: bool = False,
    layer_type: str | None = None,
    ignored: Collection[str] = (),
) -> Rope:
    """With a `layer_type`, the config has parameters for each. The `ignored` change nothing."""
    config, dim = model.config, heads_of(model, layer_type).dim
    # A trained length at the config's top level wins. It must be in place before it is checked.
    config.standardize_rope_params()
    stated = config.rope_parameters.get(layer_type) if layer_type else config.rope_parameters
    if not isinstance(stated, dict):
        raise refusal(_FIELD, config.rope_parameters, f"it must have an entry for {layer_type}")
    if stated.get("partial_rotary_factor", 1) is None:
        del stated["partial_rotary_factor"]
    parameters = {name: value for name, value in stated.items() if name not in ignored}
    share = parameters.pop("partial_rotary_factor", 1)
    # Its pairs span the whole head, and its table has zeros for those that do not turn.
    if parameters.get("rope_type") == "proportional" and _is_size(share) and share < 1:
        share = 1
    if share != 1 and not (
        may_be_partial and _is_size(share) and int(dim * share) in range(2, dim, 2)
    ):
        raise refusal("partial_rotary_factor", share)
    turned = int(dim * share)
    kind = _check(parameters, turned // 2)
    if kind == "default":
        # In float32, as in training: at position 100,000 the last bit of a frequency shows.
        exponents = torch.arange(0, turned, 2).float() / turned
        frequencies, amplitude = 1 / parameters["rope_theta"] ** exponents, 1.0
    else:
        frequencies, amplitude = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)

    if kind == "yarn":
        model.extend_context(parameters[_TRAINED] * (parameters.get("factor") or 1))
    elif kind == "longrope" and parameters["short_factor"] != parameters["long_factor"]:
        model.limit_context(parameters[_TRAINED])
    table = np.pad(frequencies.numpy(), (0, (dim - turned) // 2))
    name = f"rope.{layer_type or 'frequencies'}"
    return Rope(model.constant(name, table), turned, float(amplitude))


def rope_by_type(model: Builder) -> dict[str | None, Rope]:
    """Gemma's sliding layers and its full ones differ."""
    types = dict.fromkeys(layer.kind for layer in model.layers())
    return {kind: rope(model, layer_type=kind) for kind in types}


def no_rope(model: Builder) -> Rope:
    dim = heads_of(model).dim
    return Rope(model.constant("rope.none", np.zeros(dim // 2, np.float32)), dim)


def use_long_table(config: Any) -> None:
    """LongRoPE changes tables when a text outgrows the short one, which changes all earlier rows.

    Then speculation could not give plain decoding's tokens, so a bundle has only one table.
    """
    parameters = config.rope_parameters
    if parameters.get("rope_type") != "longrope":
        raise ExportError(
            "--long-context chooses between the two tables of LongRoPE, which this model does not "
            "use; leave it out, since the bundle allows the model's whole context anyway."
        )
    parameters["short_factor"] = parameters.get("long_factor")


def mention_long_table(config: Any) -> None:
    parameters = config.rope_parameters
    if parameters.get("short_factor") != parameters.get("long_factor"):
        logger.warning(
            "The bundle allows a context of %d tokens; for up to %d, export with --long-context.",
            parameters[_TRAINED],
            config.max_position_embeddings,
        )


def _check(parameters: Mapping[str, Any], pairs: int) -> str:
    kind = parameters.get("rope_type", "default")
    if not isinstance(kind, str) or kind not in _NEEDED:
        raise refusal(f"{_FIELD}.rope_type", kind, f"only {', '.join(_NEEDED)} are implemented")
    given = {name: value for name, value in parameters.items() if value is not None}
    for name in ("rope_theta", *_NEEDED[kind], *filter(given.get, _OPTIONAL.get(kind, ()))):
        value = given.pop(name, None)
        if name in ("short_factor", "long_factor"):
            if not isinstance(value, list) or len(value) != pairs or not all(map(_is_size, value)):
                raise refusal(f"{_FIELD}.{name}", value, f"it must list {pairs} numbers above 0")
        elif not _is_size(value) or (name in ("rope_theta", _TRAINED) and value <= 1):
            raise refusal(f"{_FIELD}.{name}", value, "it is not a possible number")
    for name, value in given.items():
        is_off = value == 0 and name.startswith(("mscale", "beta"))
        if name not in ("rope_type", "type", *_FREE.get(kind, ())) and not is_off:
            raise refusal(f"{_FIELD}.{name}", value)
    return kind


def _is_size(value: object) -> bool:
    return isinstance(value, int | float) and value is not True and 0 < value < _LARGEST
