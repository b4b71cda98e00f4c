"""CATS: two of Kangaroo's adapters, one that drafts and a deeper one that corrects the draft."""

from edgespec.bundle.head_manifest import Design
from edgespec.bundle.program import Program
from edgespec.bundle.reading import Reading
from edgespec.bundle.target import Target
from edgespec_export.heads import tables
from edgespec_export.heads.adapter import adapter, is_adapter
from edgespec_export.heads.builder import HeadBuilder
from edgespec_export.heads.checkpoint import HeadCheckpoint
from edgespec_export.heads.fit import check_fit
from edgespec_export.heads.layer_config import layer_config
from edgespec_export.heads.method import Method, Statement

_USUAL_EXIT = 3
# Its authors' paper has the first, and their code the second.
_USUAL_VERIFIER_LAYERS = (15, 10)
_PROGRAMS = {"drafter.": ("context", "draft"), "verifier.": ("verifier-context", "verifier")}


def read(checkpoint: HeadCheckpoint, target: Target) -> Statement:
    settings, verifier = checkpoint.settings, checkpoint.within("verifier.")
    check_fit(verifier, target, verifier.settings.count("hidden_size"))
    early = settings.count("exit_layer", _USUAL_EXIT)
    # A verifier with a config.json of its own is a whole Kangaroo head.
    field = "verifier_layer" if verifier.settings is settings else "exit_layer"
    is_stated = verifier.settings.get(field) is not None
    deep = (verifier.settings.count(field),) if is_stated else _USUAL_VERIFIER_LAYERS
    taps = tuple((early + step, layer) for layer in deep for step in (0, -1, 1))
    return Statement("CATS", Reading(taps[0]), taps[1:], exits_early=True)


def build(head: HeadBuilder, reading: Reading) -> Design:
    assert reading.taps
    # As stated, each adapter has its own.
    is_stated = reading.rope_base == layer_config(head.checkpoint.settings).rope_base
    programs, base = dict[str, Program](), None if is_stated else reading.rope_base
    for index, (prefix, names) in enumerate(_PROGRAMS.items()):
        tap, column = reading.taps[index], index * head.target.hidden_size
        programs |= adapter(head, prefix, names, tap=tap, column=column, rope_base=base)
    return Design("cats", reading.taps, programs, vocabulary=tables.vocabulary(head))


METHOD = Method(
    "cats",
    lambda checkpoint: is_adapter(checkpoint.within("drafter.")),
    lambda checkpoint: checkpoint.settings.count("hidden_size"),
    read,
    build,
)
