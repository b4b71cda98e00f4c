"""The steps of `edgespec train`: data, training, import and measurement."""

import contextlib
import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from time import monotonic

from edgespec.bench.questions import Question
from edgespec.bundle.head_manifest import HeadManifest
from edgespec.bundle.manifest import MANIFEST_FILE
from edgespec.bundle.replacing import check_replaceable
from edgespec.bundle.target import Target
from edgespec.device.host import require_memory
from edgespec.errors import ResourceError, TooLittleMemoryError
from edgespec.head_import import import_head
from edgespec.load_options import LoadOptions
from edgespec.opening import open_bundle, resolve_threads
from edgespec.storage.atomic import replacing_file
from edgespec.storage.cache_lock import using_cache
from edgespec.storage.disk import format_bytes
from edgespec.training.data_set import DataSet, Progress, unseen_prompts
from edgespec.training.gateway import Outcome, Run, Team, head_bytes, taps_for, train_head
from edgespec.training.locks import holding
from edgespec.training.plan import Budget
from edgespec.training.speed import Comparison, compare_speed

logger = logging.getLogger(__name__)

# Beyond the budget, for a first build of the bundle.
_PATIENCE_S = 3600


@dataclass(frozen=True)
class Order:
    bundle: str
    method: str
    output: Path
    users: Sequence[Question]
    minutes: float
    options: LoadOptions


@dataclass(frozen=True)
class Trained:
    outcome: Outcome
    checkpoint: Path
    prompts: list[list[int]]
    bundle: Path
    budget: Budget


def train(
    order: Order, progress: Progress, report: Callable[[float, dict[str, float]], None]
) -> Trained | None:
    """Of several processes, only the leader has a result."""
    start, options, method = monotonic(), order.options, order.method
    check_replaceable(order.output.resolve(), "draft head")
    _require_writable(order.output)
    team = Team(60 * order.minutes + _PATIENCE_S, resolve_threads(options.threads))
    budget = Budget(60 * order.minutes, team.on_gpu)
    with using_cache(options.cache), contextlib.ExitStack() as stack:
        bundle = open_bundle(order.bundle, options.cache)
        target = Target(bundle)
        data_set = DataSet(bundle, order.users, taps_for(method, target))
        memory_bytes, disk_bytes = head_bytes(method, target, team.on_gpu)
        _require_memory(memory_bytes, team)
        state = data_set.folder / f"{method}-{order.minutes:g}-minutes.state"
        if team.leads:
            stack.enter_context(holding(data_set.folder / f"{method}.lock", _refuse_second))
        if state.exists():
            logger.info("Resuming the interrupted training.")
        elif team.is_first_on_machine:
            data_set.prepare(budget, options, disk_bytes, progress)
        team.wait()
        texts = data_set.texts()
        if team.leads:
            tokens = sum(len(text.answer) for text in texts)
            logger.info("The data set has %d answers, of %d tokens in all.", len(texts), tokens)
        checkpoint = data_set.folder / f"{method}-checkpoint"
        run = Run(method, budget.training(monotonic() - start), state, checkpoint, progress, report)
        outcome = train_head(run, target, data_set.data(texts), team)
        team.disband()
        if outcome is None:
            return None
        manifest = import_head(
            str(checkpoint),
            bundle.path,
            order.output,
            progress=progress,
            trusted=True,
            threads=options.threads,
        )
        _record_agreement(order.output, manifest, outcome)
        # Only now, so that a failed import does not cost the training.
        state.unlink()
    return Trained(outcome, checkpoint, unseen_prompts(texts), bundle.path, budget)


def measure(order: Order, trained: Trained) -> Comparison | None:
    seconds = trained.budget.measuring
    return compare_speed(trained.bundle, order.output, trained.prompts, seconds, order.options)


def _record_agreement(head: Path, manifest: HeadManifest, outcome: Outcome) -> None:
    """The import measures on dialogues that the head was trained on."""
    held_out = replace(manifest, agreement=next(iter(outcome.agreement.values())))
    with replacing_file(head / MANIFEST_FILE) as file:
        file.write(held_out.to_json().encode())


def _require_writable(output: Path) -> None:
    """Now, and not after an hour."""
    folder = next(parent for parent in output.resolve().parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise ResourceError(f"Cannot write in {folder}; choose another --output.")


def _require_memory(needed: int, team: Team) -> None:
    if not team.on_gpu:
        require_memory(needed, "The head and its training", "train on a larger machine")
    elif needed > (free := team.free_gpu_bytes()):
        raise TooLittleMemoryError(
            f"The head and its training need {format_bytes(needed)} of the GPU's memory, but only "
            f"{format_bytes(free)} is free; close other programs, or train on a larger GPU."
        )


def _refuse_second() -> None:
    raise ResourceError(
        "Another process is training this method on the same data; wait for it, or stop it."
    )
