"""The training loop. Its schedule runs on the leader's clock."""

import random
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from time import monotonic
from typing import Any

import torch

from edgespec.bundle.target import Target
from edgespec.errors import BackendError
from edgespec_export.training.agreement import Examiner
from edgespec_export.training.batches import Data, Packer, grouped, shuffled_epochs
from edgespec_export.training.methods import BATCH_ROWS, choose_vocabulary, make_head
from edgespec_export.training.optimiser import Optimiser
from edgespec_export.training.saving import read_state, save_checkpoint, save_state
from edgespec_export.training.team import Team

# With more, a head only learns the text by heart.
MOST_EPOCHS = 20

_LEAST_STEPS_PER_EPOCH = 8
_SAVE_EVERY_S = 60
_REPORTS, _REPORT_ROWS, _FINAL_ROWS = 10, 1024, 8192
_SAMPLE_ROWS = 4096
# The rates were chosen at this width. Muon's falls with the root of the width.
_TUNED_WIDTH = 576


@dataclass(frozen=True)
class Run:
    method: str
    #: For training. A resumed run keeps those that it began with.
    seconds: float
    state: Path
    checkpoint: Path
    progress: Callable[[str, int, int], None]
    #: Gets the share of the training that is done, and the held-out agreement.
    report: Callable[[float, dict[str, float]], None]


@dataclass
class Clock:
    seconds: float
    most_rows: int
    spent: float = 0.0
    #: Answer tokens seen, by all processes.
    rows: int = 0
    steps: int = 0

    @property
    def progress(self) -> float:
        return min(1.0, max(self.spent / self.seconds, self.rows / self.most_rows))


@dataclass(frozen=True)
class Outcome:
    seconds: float
    tokens_seen: int
    agreement: dict[str, float]
    held_out_tokens: int


def train_head(run: Run, target: Target, data: Data, team: Team) -> Outcome | None:
    """Only the leader writes files, and has an outcome."""
    trainer = Trainer(run, target, data, team)
    if not team.leads:
        trainer.train(lambda: None)
        return None
    output_rows = torch.from_numpy(target.head_weights()).to(team.device)
    examiner = Examiner(trainer.head, trainer.packer, data.held_out, output_rows)
    saved_at, reported = trainer.clock.spent, int(trainer.clock.progress * _REPORTS)

    def after_step() -> None:
        nonlocal saved_at, reported
        clock = trainer.clock
        run.progress("Training", max(1, int(1000 * clock.progress)), 1000)
        if clock.spent - saved_at > _SAVE_EVERY_S:
            save_state(run.state, trainer.state())
            saved_at = clock.spent
        if reported < int(clock.progress * _REPORTS) < _REPORTS:
            reported = int(clock.progress * _REPORTS)
            run.report(clock.progress, examiner.agreement(_REPORT_ROWS)[0])

    save_state(run.state, trainer.state())
    try:
        run.progress("Training", 0, 1000)
        trainer.train(after_step)
    finally:
        save_state(run.state, trainer.state())
    save_checkpoint(run.checkpoint, trainer.head)
    return Outcome(trainer.clock.spent, trainer.clock.rows, *examiner.agreement(_FINAL_ROWS))


class Trainer:
    def __init__(self, run: Run, target: Target, data: Data, team: Team) -> None:
        """Everyone starts from the leader's state, since each machine may have its own cache."""
        self._data, self._team = data, team
        saved = team.leaders(read_state(run.state) if team.leads else None)
        vocabulary = (
            saved["vocabulary"]
            if saved
            else team.leaders(choose_vocabulary(target, data.training, team.on_gpu))
        )
        torch.manual_seed(0)
        self.head = head = make_head(run.method, target, vocabulary, team.device)
        self.packer = Packer(data.states, head.taps(target.layers), head.shift, team.device)
        rate = head.learning_rate * (_TUNED_WIDTH / target.hidden_size) ** 0.5
        self._optimiser = Optimiser(head.parameters(), rate, team.dtype)
        rows = sum(example.answer_tokens for example in data.training)
        self._batch_rows = min(BATCH_ROWS[team.on_gpu], rows // _LEAST_STEPS_PER_EPOCH)
        self.clock = Clock(run.seconds, MOST_EPOCHS * rows)
        if saved:
            self._restore(saved)
            return
        sample = next(grouped(shuffled_epochs(data.training, 0), _SAMPLE_ROWS))
        with torch.no_grad():
            head.adapt(self.packer.pack(sample))
        self._restore(team.leaders(self.state()))

    def state(self) -> dict[str, Any]:
        return {
            "vocabulary": self.head.frozen.vocabulary.tolist(),
            "head": self.head.state_dict(),
            "optimiser": self._optimiser.state_dict(),
            "clock": asdict(self.clock),
        }

    def _restore(self, state: dict[str, Any]) -> None:
        self.head.load_state_dict(state["head"])
        self._optimiser.load_state_dict(state["optimiser"])
        self.clock = Clock(**state["clock"])

    def train(self, after_step: Callable[[], None]) -> None:
        team, optimiser = self._team, self._optimiser
        seed = self.clock.steps * team.size + team.rank
        groups = grouped(shuffled_epochs(self._data.training, seed), self._batch_rows)
        chance, start = random.Random(seed), monotonic() - self.clock.spent
        while self.clock.progress < 1:
            batch = self.packer.pack(next(groups), chance)
            with team.autocast():
                pulls = self.head.pulls(batch)
            torch.autograd.backward(*zip(*pulls, strict=True))
            team.average_gradients(optimiser.parameters)
            if not optimiser.step(self.clock.progress):
                raise BackendError(
                    "A gradient is NaN or infinite, so training stopped; check the bundle with "
                    "`edgespec run`, and delete its data with `edgespec cache clean BUNDLE`."
                )
            self.clock.steps += 1
            self.clock.rows += len(batch.offsets) * team.size
            self.clock.spent = monotonic() - start
            self.clock = team.leaders(self.clock)
            after_step()
