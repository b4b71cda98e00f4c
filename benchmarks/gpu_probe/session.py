"""A stage's own process: `python -m benchmarks.gpu_probe.session MODULE FILE DEADLINE SETTINGS`."""

import importlib
import json
import math
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks.gpu_probe.stages import Settings


def write_json(path: Path, value: object) -> None:
    """A reader finds the old file or the new one, whenever this process is killed."""
    scratch = path.with_name(f".{path.name}")
    scratch.write_text(json.dumps(value, indent=1, allow_nan=False) + "\n")
    scratch.replace(path)


class Session:
    """Stores each result at once, since the stage may be killed before the next."""

    def __init__(self, settings: Settings, path: Path, deadline: float) -> None:
        self.settings, self._path, self._deadline = settings, path, deadline
        self.results: dict[str, Any] = {"checks": [], "skipped": {}, "figures": {}}

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def check(self, name: str, problem: str | None, **numbers: float | None) -> None:
        """It has passed if there is no `problem`."""
        finite = {key: n for key, n in numbers.items() if n is not None and math.isfinite(n)}
        self.results["checks"].append({"name": name, "problem": problem, **finite})
        self._save(f"FAILED {name}: {problem}" if problem else f"ok {name}")

    def skip(self, name: str, reason: str) -> None:
        self.results["skipped"][name] = reason
        self._save(f"skipped {name}: {reason}")

    def figure(self, *keys: object, value: object) -> None:
        *parents, last = map(str, keys)
        place = self.results["figures"]
        for key in parents:
            place = place.setdefault(key, {})
        place[last] = value
        self._save(f"measured {' '.join([*parents, last])}")

    def _save(self, news: str) -> None:
        write_json(self._path, self.results)
        print(f"{self.seconds_left:6.1f} s left: {news}", flush=True)


if __name__ == "__main__":
    module, path, deadline, settings = sys.argv[1:]
    session = Session(Settings(**json.loads(settings)), Path(path), float(deadline))
    importlib.import_module(module).run(session)
