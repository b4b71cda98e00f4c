"""The steps from a checkpoint to a head's weights file, and a design for each of its readings."""

import dataclasses
import itertools
from dataclasses import dataclass

from edgespec.bundle.head_manifest import Design
from edgespec.bundle.reading import Reading
from edgespec.bundle.target import Target
from edgespec.errors import ExportError, OptionError
from edgespec_export.checkpoint import Checkpoint
from edgespec_export.finding import find_model
from edgespec_export.heads.builder import HeadBuilder
from edgespec_export.heads.checkpoint import HeadCheckpoint, open_checkpoint
from edgespec_export.heads.fit import check_fit
from edgespec_export.heads.layer_config import USUAL_ROPE_BASE, layer_config
from edgespec_export.heads.method import Method, Statement
from edgespec_export.heads.methods import METHODS
from edgespec_export.heads.signs import MTP_PREFIX, states_mtp
from edgespec_export.heads.store import Store
from edgespec_export.original import quiet_transformers
from edgespec_export.sources.gguf.model import GgufModel

_FLAGS = {"taps": "--taps", "norm_output": "--norm-output", "rope_base": "--rope-base"}


@dataclass(frozen=True)
class HeadExport:
    """Everything has been checked, and nothing written."""

    name: str
    layout: str
    #: The first is what the checkpoint and the overrides say.
    designs: dict[Reading, Design]
    store: Store
    notes: list[str]


@quiet_transformers()
def plan_head(
    name: str,
    target: Target,
    weights: str,
    *,
    revision: str | None,
    overrides: Reading,
    original: str | None,
    has_doubts: bool,
) -> HeadExport:
    """With `has_doubts`, there is a design for every likely reading of what is not overridden."""
    checkpoint = open_checkpoint(name, revision)
    method, settings = _method_of(checkpoint), checkpoint.settings
    check_fit(checkpoint, target, method.target_width(checkpoint))
    statement = method.read(checkpoint, target)
    choices = _choices(checkpoint, target, statement, overrides)
    if original is not None and method.name != "dflash":
        raise OptionError(f"{statement.layout} has no mask token; leave out --original.")
    readings = [Reading(*facts) for facts in itertools.product(*choices)]  # type: ignore[arg-type]
    head = HeadBuilder(checkpoint, target, Store(weights), original)
    designs = {each: method.build(head, each) for each in readings[: None if has_doubts else 1]}
    checkpoint.check_all_used(statement.layout)
    notes = list(head.notes)
    if overrides.taps is None and readings[0].taps != statement.reading.taps:
        notes.append(f"It implies {Reading(statement.reading.taps)}, which the target cannot have.")
    longest = target.bundle.manifest.sizes.max_context
    if statement.has_rope and (own := settings.count("max_position_embeddings", longest)) < longest:
        notes.append(f"It was made for {own} positions, and may guess worse in longer texts.")
    return HeadExport(checkpoint.name, statement.layout, designs, head.store, notes)


def has_own_head(model: str, revision: str | None) -> bool:
    """Whether a model's checkpoint holds an MTP head."""
    source = find_model(model, revision)
    if isinstance(source, GgufModel):
        return source.has_mtp
    if not (isinstance(source, Checkpoint) and states_mtp(source.fields)):
        return False
    return any(name.startswith(MTP_PREFIX) for name in source.tensors())


def _method_of(checkpoint: HeadCheckpoint) -> Method:
    for method in METHODS.values():
        if method.recognises(checkpoint):
            return method
    raise ExportError(
        f"The tensors of {checkpoint.name}, such as {min(checkpoint.tensors, default='none')}, are "
        f"not those of a draft head that edgespec knows; choose one of {', '.join(METHODS)}."
    )


def _choices(
    checkpoint: HeadCheckpoint, target: Target, statement: Statement, overrides: Reading
) -> list[list[object]]:
    """For each field of a reading, the stated value and then the others."""
    stated = statement.reading
    choices: dict[str, list[object]] = {name: [value] for name, value in vars(stated).items()}
    open_facts = set[str]()
    if statement.other_taps is not None:
        open_facts.add("taps")
        choices["taps"] = list(_taps(checkpoint, target, statement, overrides.taps))
    if stated.norm_output is not None:
        open_facts.add("norm_output")
        choices["norm_output"].append(not stated.norm_output)
    if statement.has_rope:
        open_facts.add("rope_base")
        base = layer_config(checkpoint.settings).rope_base
        other = _rope_base_of(target) if base == USUAL_ROPE_BASE else USUAL_ROPE_BASE
        choices["rope_base"] = list(dict.fromkeys([base, other]))
    for name, value in overrides.given().items():
        if name not in open_facts:
            raise OptionError(f"{_FLAGS[name]} does not apply to {statement.layout}; leave it out.")
        choices[name] = [value]
    return [choices[field.name] for field in dataclasses.fields(Reading)]


def _taps(
    checkpoint: HeadCheckpoint, target: Target, statement: Statement, given: tuple[int, ...] | None
) -> list[tuple[int, ...]]:
    """Stated ids that would be impossible as taps are off by one, or for another model."""
    stated, layers = statement.reading.taps or (), target.layers
    if given is not None:
        if len(given) != len(stated) or not statement.are_possible(given, layers):
            raise OptionError(
                f"{statement.layout} cannot have the taps {','.join(map(str, given))} in a model "
                f"of {layers} layers; give --taps {statement.tap_rule(layers)}."
            )
        return [given]
    listed = dict.fromkeys([stated, *(statement.other_taps or ())])
    if possible := [taps for taps in listed if statement.are_possible(taps, layers)]:
        return possible
    raise ExportError(
        f"{checkpoint.name} reads the layers {','.join(map(str, stated))} of "
        f"{checkpoint.settings.target_name}, but {target.name} has {layers} layers; give that "
        f"model's bundle as --for, or give --taps {statement.tap_rule(layers)}."
    )


def _rope_base_of(target: Target) -> float:
    """From its two highest frequencies, which every kind of scaling leaves in proportion."""
    table = target.frequencies().astype(float)
    if len(table) < 2 or not table[1] > 0:
        return USUAL_ROPE_BASE
    return float(f"{(table[0] / table[1]) ** (table > 0).sum():.4g}")
