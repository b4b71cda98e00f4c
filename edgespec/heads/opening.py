"""Opening a draft head's programs beside their target."""

import contextlib

from edgespec.backends.base import Backend
from edgespec.backends.builder import Builder, Sharing
from edgespec.backends.cache import open_program
from edgespec.bundle.head_bundle import HeadBundle
from edgespec.bundle.manifest import MANIFEST_FILE
from edgespec.bundle.reader import Bundle
from edgespec.errors import first_line
from edgespec.heads.adapter import AdapterHead
from edgespec.heads.assistant import AssistantHead
from edgespec.heads.base import DraftHead
from edgespec.heads.block import BlockHead
from edgespec.heads.eagle import EagleHead
from edgespec.heads.medusa import MedusaHead

_NETWORKS: dict[str, type[DraftHead]] = {
    "eagle3": EagleHead,
    "eagle": EagleHead,
    "medusa": MedusaHead,
    "dflash": BlockHead,
    "kangaroo": AdapterHead,
    "cats": AdapterHead,
    "mtp": EagleHead,
    "assistant": AssistantHead,
}


def open_head(
    files: HeadBundle,
    bundle: Bundle,
    builder: Builder,
    target: Backend,
    closing: contextlib.ExitStack,
    *,
    rebuild: bool = False,
) -> DraftHead:
    """`target` has the head's taps, and its cache is emptied. `closing` gets the programs."""
    design, programs = files.manifest.design, dict[str, Backend]()
    target.rewind(0)
    for name, program in design.programs.items():
        caches = [(target, program.target_caches)] if program.target_caches else []
        if program.cache_of:
            count = sum(bool(op.cache_name) for op in program.operators)
            caches.append((programs[program.cache_of], count))
        beside = builder.with_sharing(Sharing(target, tuple(caches)))
        try:
            programs[name] = open_program(beside, bundle, files, name, rebuild=rebuild)
        except ValueError as error:
            raise files.damaged(MANIFEST_FILE, first_line(error)) from error
        closing.callback(programs[name].close)
    return _NETWORKS[design.method](files, target, programs)
