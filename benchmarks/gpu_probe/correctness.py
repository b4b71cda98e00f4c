"""Stage 3: the kernels against their definitions, and equal bits."""

import contextlib
import functools
import multiprocessing
import os
import tempfile
from pathlib import Path

from benchmarks.gpu_probe.equal_bits import check_equal_bits
from benchmarks.gpu_probe.lab import BITS, Lab
from benchmarks.gpu_probe.session import Session
from benchmarks.gpu_probe.stages import Settings
from edgespec.bundle.tensors import WEIGHT_BITS
from edgespec.errors import EdgespecError
from edgespec.selftest.checks import Check, Outcome, all_checks
from edgespec.selftest.compare import compare
from edgespec.selftest.random_model import RandomModel
from edgespec.selftest.shapes import GROUP_SIZES

PREFIX = "Definition"
# Most of a check is NumPy on one core, and takes up to 4 GB.
_MOST_WORKERS = 8
_ENDING_S = 3


def run(session: Session) -> None:
    settings, lab = session.settings, Lab(session.settings)
    names = [f"{PREFIX}: {c.operator} ({c.weights}, {c.shape})" for c in _checks(lab)]
    workers = min(max(len(os.sched_getaffinity(0)) // 2, 1), _MOST_WORKERS)
    # CUDA does not survive a fork.
    with multiprocessing.get_context("spawn").Pool(workers) as pool:
        pending = pool.imap_unordered(functools.partial(run_check, settings), range(len(names)))
        try:
            check_equal_bits(session, lab)
        except EdgespecError as error:
            session.check("Equal bits", str(error))
        for done in range(len(names)):
            try:
                index, outcome = pending.next(max(session.seconds_left - _ENDING_S, 0))
            except multiprocessing.TimeoutError:
                # One that hangs looks the same, so this is no mere skip.
                left = f"{len(names) - done} of {len(names)} did not end in time"
                session.check(f"{PREFIX}: the other checks", left)
                return
            session.check(names[index], outcome.problem, error=outcome.error, limit=outcome.limit)


def _checks(lab: Lab) -> list[Check]:
    sizes = lab.sizes
    shape = sizes.shapes[sizes.main]
    at_length = f"{shape.heads} heads at {sizes.contexts[-1]} tokens"
    checks = list(all_checks(lab, shape))
    usual = {check.operator for check in checks}
    of_families = {
        (check.operator, check.weights, check.shape): check
        for family in sizes.families.values()
        for check in all_checks(lab, family)
        if check.operator not in usual
    }
    checks += of_families.values()
    int4_first = sorted(checks, key=lambda check: WEIGHT_BITS[check.weights])
    return [
        Check("TreeAttention", "int4", at_length, functools.partial(_long_attention, lab)),
        *int4_first[: sizes.most_checks],
    ]


def run_check(settings: Settings, index: int) -> tuple[int, Outcome]:
    check = _checks(Lab(settings))[index]
    try:
        with tempfile.TemporaryDirectory(dir=settings.work) as folder:
            return index, check.run(Path(folder))
    except EdgespecError as error:
        return index, Outcome(str(error))


def _long_attention(lab: Lab, folder: Path) -> Outcome:
    """The self-test's context is too short for many blocks to share it."""
    sizes = lab.sizes
    shape = sizes.shapes[sizes.main]
    model = RandomModel(folder, BITS, GROUP_SIZES[BITS], shape.qkv_width, 512, table_bits=8)
    model.add_tree_attention(shape.heads, shape.kv_heads, shape.head_dim, qk_norm=True)
    model.finish(model.matrix(model.vocab_size, shape.heads * shape.head_dim, bits=8))
    with contextlib.closing(model.open(lab, sizes.capacity)) as backend:
        found = compare(backend, model, (*sizes.rows, sizes.prompt_rows), sizes.contexts[-1])
    limit = lab.tolerance("int4").at(0)
    if not found.worst <= limit:
        return Outcome("it differs from the reference", found.worst, limit)
    problem = f"a row's bits change at {found.uneven[0]} rows" if found.uneven else None
    return Outcome(problem, found.worst, limit)
