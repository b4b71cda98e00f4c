"""`keep_learning`: the drafters' lessons, read at the start and written rarely."""

import asyncio
import logging
import threading
from pathlib import Path

from edgespec.decoding.lessons import Lessons
from edgespec.drafters import stored
from edgespec.errors import DataError, ResourceError, first_line
from edgespec.model import Model
from edgespec.storage.paths import state_home

logger = logging.getLogger(__name__)

# Flash wears out, and a power cut loses only what speeds up answers.
WRITE_INTERVAL_S = 3600.0


class KeptLearning:
    """A file that cannot be read or written costs speed, and never stops the service."""

    def __init__(self) -> None:
        self._lessons: Lessons | None = None
        self._writing = threading.Lock()

    def restore(self, model: Model) -> None:
        self._fingerprint = fingerprint = model.tokenizer.fingerprint
        # One for each tokenizer, so that going back to an earlier model finds its own.
        self._path: Path = state_home() / f"learning-{fingerprint[:16]}.npz"
        saved = {}
        try:
            if self._path.exists():
                saved = stored.read_learning(self._path, fingerprint, model.vocab_size)
        except (DataError, OSError) as error:
            logger.warning("The drafter starts without what it had learnt: %s", error)
        lessons = model.keep_lessons(saved)
        self._written, self._lessons = lessons.changes, lessons

    async def keep_saving(self) -> None:
        while True:
            await asyncio.sleep(WRITE_INTERVAL_S)
            await asyncio.to_thread(self.save)

    def save(self) -> None:
        """Only if there is something new."""
        with self._writing:
            if self._lessons is None or (changes := self._lessons.changes) == self._written:
                return
            try:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                stored.write_learning(self._path, self._fingerprint, self._lessons.by_caller())
                self._written = changes
            except (ResourceError, OSError) as error:
                logger.warning("What the drafter has learnt is not saved: %s.", first_line(error))
