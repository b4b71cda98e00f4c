"""How far a bundle's predictions are from the original's."""

import logging

import numpy as np
import torch

from edgespec.bundle.manifest import Quality
from edgespec.bundle.tensors import Floats
from edgespec.errors import ExportError

logger = logging.getLogger("edgespec.export")

# Float formats lose next to nothing, so more than this means that we misread the model.
_MOST_KL = {"fp32": 1e-4, "fp16": 1e-2}
_WORRYING_KL = 0.5
_ROWS_AT_A_TIME = 32


def compare(original: Floats, exported: Floats) -> Quality:
    """From logits of [tokens, vocabulary]."""
    divergence = 0.0
    for start in range(0, len(original), _ROWS_AT_A_TIME):
        p, q = (
            torch.tensor(logits[start : start + _ROWS_AT_A_TIME]).double().log_softmax(-1)
            for logits in (original, exported)
        )
        divergence += float((p.exp() * (p - q)).sum())
    return Quality(
        tokens=len(original),
        kl_divergence=max(divergence / len(original), 0.0),
        top1_agreement=float(np.mean(original.argmax(-1) == exported.argmax(-1))),
        max_logit_error=float(np.abs(original - exported).max()),
    )


def check_quality(quality: Quality, weights: str) -> None:
    if not np.isfinite(quality.max_logit_error):
        raise ExportError(
            "The model computes NaN or infinite logits; download or save the checkpoint again."
        )
    if quality.kl_divergence > _MOST_KL.get(weights, np.inf):
        raise ExportError(
            f"The {weights} bundle disagrees with transformers (KL divergence "
            f"{quality.kl_divergence:.2g}), so it was discarded; report this with its config.json."
        )
    if quality.kl_divergence > _WORRYING_KL:
        logger.warning("This model loses much at %s; consider a wider --weights.", weights)
