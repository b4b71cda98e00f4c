"""Kangaroo: the target's own first layers draft, through an adapter."""

from edgespec.bundle.head_manifest import Design
from edgespec.bundle.reading import Reading
from edgespec.bundle.target import Target
from edgespec_export.heads import tables
from edgespec_export.heads.adapter import adapter, is_adapter
from edgespec_export.heads.builder import HeadBuilder
from edgespec_export.heads.checkpoint import HeadCheckpoint
from edgespec_export.heads.method import Method, Statement, off_by_one

_USUAL_EXIT = 2


def read(checkpoint: HeadCheckpoint, target: Target) -> Statement:
    taps = (checkpoint.settings.count("exit_layer", _USUAL_EXIT),)
    return Statement("Kangaroo", Reading(taps), off_by_one(taps), exits_early=True)


def build(head: HeadBuilder, reading: Reading) -> Design:
    assert reading.taps
    [tap], base = reading.taps, reading.rope_base
    programs = adapter(head, "", ("context", "draft"), tap=tap, column=0, rope_base=base)
    return Design("kangaroo", reading.taps, programs, vocabulary=tables.vocabulary(head))


METHOD = Method(
    "kangaroo", is_adapter, lambda each: each.settings.count("hidden_size"), read, build
)
