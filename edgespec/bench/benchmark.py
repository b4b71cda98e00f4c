"""A whole run, from opening the model to the report."""

import contextlib
import hashlib
import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgespec.bench.client import ServerMethod
from edgespec.bench.journal import Journal
from edgespec.bench.methods import LocalMethod, MemoryMeter, Method
from edgespec.bench.questions import Question
from edgespec.bench.report import write_report
from edgespec.bench.runner import Runner
from edgespec.bundle.head_bundle import HeadBundle
from edgespec.bundle.manifest import WEIGHTS_FILE, SamplingDefaults
from edgespec.decoding.options import GenerationKeywords, resolve_options
from edgespec.device.host import device_name
from edgespec.device.monitor import Monitor
from edgespec.load_options import DRAFTER_FILES, LoadOptions
from edgespec.loading import open_factory
from edgespec.opening import LoadedModel, open_bundle
from edgespec.storage.disk import sha256_of
from edgespec.storage.paths import user_path

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Benchmark:
    options: LoadOptions
    #: Each local method's drafter and rows, by its name. The baseline comes first.
    drafters: dict[str, tuple[str, int | None]]
    #: As it was typed, for the report.
    tree_size: str
    servers: list[str]
    server_model: str | None
    questions: list[Question]
    keywords: GenerationKeywords
    repeats: int

    def run(
        self, bundle: str, output: Path, progress: Callable[[int, int], None]
    ) -> dict[str, Any]:
        """Resumes the run in `output`, if there is one. Returns the summary."""
        with contextlib.ExitStack() as stack:
            factory = stack.enter_context(contextlib.closing(open_factory(bundle, self.options)))
            target, meter = factory.target, MemoryMeter()
            monitor = Monitor(target.backend.gpu_name)
            methods: list[Method] = [
                LocalMethod(name, drafter, rows, factory, meter)
                for name, (drafter, rows) in self.drafters.items()
            ]
            methods += [
                ServerMethod(number, url, self.server_model, target.tokenizer, monitor)
                for number, url in enumerate(self.servers, 1)
            ]
            settings = self._settings(target, monitor, methods)
            journal = stack.enter_context(contextlib.closing(Journal(output, settings)))
            if journal.answers:
                total = self.repeats * len(self.questions)
                logger.info("Resuming after %d of %d questions.", len(journal.answers), total)
            costs = factory.row_costs()
            Runner(methods, self.keywords, journal).run(self.questions, self.repeats, progress)
            return write_report(output, journal, settings, self.questions, costs)

    def _settings(
        self, target: LoadedModel, monitor: Monitor, methods: list[Method]
    ) -> dict[str, Any]:
        """All that must be the same for a run to resume. The journal stores them."""
        options, keywords, board = self.options, self.keywords, monitor.board
        files = {name: getattr(options, name) for name in DRAFTER_FILES}
        return {
            "model": target.manifest.source.model,
            "weights": target.manifest.weights,
            "weights_sha256": target.manifest.files[WEIGHTS_FILE].sha256,
            "device": device_name(),
            "l4t": board and board.l4t,
            "power_mode": board and board.power_mode,
            "backend": target.backend.name,
            "hardware": target.backend.hardware,
            "context": target.backend.context,
            "methods": [method.name for method in methods],
            "tree_size": self.tree_size,
            "question_count": len(self.questions),
            "questions_sha256": hashlib.sha256(repr(self.questions).encode()).hexdigest(),
            "max_tokens": keywords["max_tokens"],
            "repeats": self.repeats,
            "temperature": keywords["temperature"],
            "seed": keywords["seed"],
            "cactus_delta": resolve_options(keywords, SamplingDefaults()).cactus_delta,
            **{name: path and Path(path).name for name, path in files.items()},
            "drafter_files_sha256": [
                *(sha256_of(user_path(p)) for p in (options.drafter_state, options.datastore) if p),
                *([open_bundle(options.draft_model).id] if options.draft_model else []),
                *([HeadBundle(user_path(options.draft_head)).id] if options.draft_head else []),
            ],
            "against": ", ".join(self.servers) or None,
            "against_model": self.server_model,
        }
