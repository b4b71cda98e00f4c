"""The checkpoint's own length limit, stop strings and suppressed tokens."""

from dataclasses import replace

from edgespec.bundle.manifest import AnswerDefaults
from edgespec.decoding.options import GenerationOptions

# Finite, so that a token that a grammar forces can still be chosen.
_SUPPRESSED = -1e12


def with_model_defaults(
    options: GenerationOptions, defaults: AnswerDefaults | None
) -> GenerationOptions:
    """A caller's own value wins, also its bias for a suppressed token."""
    if defaults is None:
        return options
    # A stop string could cut a schema's JSON short.
    may_stop = options.schema is None
    return replace(
        options,
        max_tokens=options.max_tokens or defaults.max_tokens,
        stop=options.stop or tuple(defaults.stop if may_stop else ()),
        logit_bias={**dict.fromkeys(defaults.suppressed, _SUPPRESSED), **options.logit_bias},
    )
