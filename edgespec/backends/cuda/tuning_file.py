"""What `edgespec tune` stores beside a bundle's builds."""

import dataclasses
import hashlib
import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgespec.backends.builder import code_digest
from edgespec.backends.cache import TUNING_FILE
from edgespec.backends.cuda import compiler, driver
from edgespec.backends.cuda.compiler import Cubin
from edgespec.backends.cuda.driver import Gpu
from edgespec.backends.cuda.layout import Layout
from edgespec.backends.cuda.tuning import Tuning
from edgespec.backends.plan import Plan
from edgespec.backends.record import Record
from edgespec.bundle.ops.fields import Role, fields_of
from edgespec.device.board import power_mode
from edgespec.device.system_files import system_root
from edgespec.errors import BackendError
from edgespec.storage.atomic import read_cached_json, replacing_file
from edgespec.typed_json import as_type

logger = logging.getLogger(__name__)

FORMAT, FORMAT_VERSION = "edgespec-tuning", 1

_POWER_MODE = "power mode"
_DAMAGE = (KeyError, TypeError, ValueError, AttributeError)


@dataclass(frozen=True)
class Tuned:
    #: None in another power mode, where only the splitting still holds.
    tuning: Tuning | None
    split_multiprocessors: int
    #: The kernels that the default tuning does not need.
    cubins: dict[str, Cubin]
    #: Tells this tuning from others, in a file's name.
    label: str

    def over(self, default: Tuning) -> Tuning:
        splitting = self.split_multiprocessors
        return self.tuning or dataclasses.replace(default, split_multiprocessors=splitting)


def write(builds: Path, gpu: Gpu, plan: Plan, tuning: Tuning, cubins: dict[str, Cubin]) -> None:
    content = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "key": _key(gpu),
        "sizes": _sizes(plan),
        "tuning": dataclasses.asdict(tuning),
        "kernels": json.loads(compiler.cubins_to_json(cubins)),
    }
    content = json.loads(json.dumps(content))  # whose keys are strings, and sort as such
    with replacing_file(builds / TUNING_FILE, "set XDG_CACHE_HOME to another folder") as file:
        file.write(json.dumps(content | {"checksum": _checksum(content)}, indent=1).encode())


def read(builds: Path, gpu: Gpu, *, warns: bool = True) -> Tuned | None:
    if not (builds / TUNING_FILE).exists():
        return None
    tuned, problem = _parse(read_cached_json(builds / TUNING_FILE), gpu)
    if problem and warns:
        logger.warning(
            "The tuning %s, so the defaults are used; run `edgespec tune`, or for the service "
            "`edgespec service install --tune`.",
            problem,
        )
    return tuned


def find_for_sizes(every_build: Path, gpu: Gpu, plan: Plan) -> Tuned | None:
    """Of any bundle whose operators have the sizes of this plan's."""
    for path in sorted(every_build.glob(f"*/{TUNING_FILE}")):
        tuned, problem = _parse(content := read_cached_json(path), gpu)
        if not problem and content["sizes"] == _sizes(plan):
            return tuned
    return None


def _parse(content: Any, gpu: Gpu) -> tuple[Tuned | None, str | None]:
    try:
        if (content["format"], content["format_version"]) != (FORMAT, FORMAT_VERSION):
            return None, "is from another release"
        if (checksum := content.pop("checksum")) != _checksum(content):
            return None, "is damaged"
        changed = [name for name, now in _key(gpu).items() if content["key"].get(name) != now]
        problem = f"is stale (its {changed[0]} changed)" if changed else None
        if set(changed) - {_POWER_MODE}:
            return None, problem
        tuning = as_type(Tuning, content["tuning"])
        cubins = compiler.cubins_from_json(json.dumps(content["kernels"]).encode())
    except _DAMAGE:
        return None, "is damaged"
    # A power mode must not change a seed's text.
    splitting = tuning.split_multiprocessors
    return Tuned(None if changed else tuning, splitting, cubins, checksum), problem


def _key(gpu: Gpu) -> dict[str, str | None]:
    key = {
        "GPU": gpu.description,
        "CUDA driver": driver.driver_version(),
        "kernel source": compiler.source_digest(),
        "code": code_digest(),
        _POWER_MODE: power_mode(system_root()),
    }
    try:
        return key | {"NVRTC": compiler.nvrtc_version()}
    except BackendError:  # a cached build runs without it
        return key


def _sizes(plan: Plan) -> str:
    """Without the vocabulary, which export cuts down to the tokenizer's."""
    embed, *body, head = plan.operators
    tables = [(op.weight.bits, op.weight.group_size) for op in (embed, head)]
    return _checksum([tables, *map(_sizes_of, body)])


def _sizes_of(op: Record) -> str:
    """Without switches and vectors, which cost so little that a random model may differ in them."""
    counts = [getattr(op, field.name) for field in fields_of(op.kind) if field.type is int]
    return repr([op.kind.__name__, counts, *map(Layout.of, op.given(Role.MATRIX).values())])


def _checksum(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]
