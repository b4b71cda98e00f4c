"""Question files: Spec-Bench's, other JSON Lines, or plain text with a prompt per line."""

import itertools
import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from edgespec.errors import DataError
from edgespec.storage.text import read_text
from edgespec.typed_json import parse_json

#: Model-written, for this project.
BUILT_IN = Path(__file__).with_name("questions.jsonl")

_MT_BENCH = {
    "writing",
    "roleplay",
    "reasoning",
    "math",
    "coding",
    "extraction",
    "stem",
    "humanities",
}
_OBJECT = re.compile(r'\{\s*"')
_UNNAMED_TASK = "prompts"
_FORM = 'write each line as {"turns": ["..."]} or {"prompt": "..."}'


@dataclass(frozen=True)
class Question:
    question_id: int
    category: str
    turns: tuple[str, ...]

    @property
    def task(self) -> str:
        return "mt_bench" if self.category in _MT_BENCH else self.category


def read_questions(path: Path | None) -> list[Question]:
    path = path or BUILT_IN
    # Not splitlines(), which also splits at characters that a JSON string may hold.
    lines = [
        (n, line.strip()) for n, line in enumerate(read_text(path).split("\n"), 1) if line.strip()
    ]
    if not lines:
        raise DataError(f"{path} has no questions; give a prompt per line, as text or as JSON.")
    is_json = path.suffix.lower() in (".jsonl", ".json", ".ndjson") or _OBJECT.match(lines[0][1])
    questions: dict[int, Question] = {}
    unused = 1
    for position, (number, line) in enumerate(lines, 1):
        try:
            unused = next(n for n in itertools.count(max(position, unused)) if n not in questions)
            question = _parse(parse_json(line) if is_json else line, unused)
            if question.question_id in questions:
                raise ValueError(f"question_id {question.question_id} occurs twice")
        except ValueError as error:
            reason = error.msg if isinstance(error, json.JSONDecodeError) else error
            raise DataError(f"Line {number} of {path} is malformed ({reason}); {_FORM}.") from error
        questions[question.question_id] = question
    return list(questions.values())


def _parse(stored: Any, position: int) -> Question:
    fields = {"prompt": stored} if isinstance(stored, str) else stored
    if not isinstance(fields, dict):
        raise ValueError("it is not a JSON object")
    turns = fields.get("turns", [fields.get("prompt")])
    if not (
        isinstance(turns, list) and turns and all(isinstance(t, str) and t.strip() for t in turns)
    ):
        raise ValueError("it has no text to ask")
    number, category = fields.get("question_id"), fields.get("category") or _UNNAMED_TASK
    if number is not None and type(number) is not int:
        raise ValueError("its question_id is not a whole number")
    if not isinstance(category, str) or category == "overall":
        raise ValueError('its category is not a string, or is "overall"')
    "".join([category, *turns]).encode()  # JSON can spell half a surrogate pair
    return Question(position if number is None else number, category, tuple(turns))


def select(questions: list[Question], per_task: int | None, turns: int | None) -> list[Question]:
    """Evenly spaced within each task. Tasks take turns, or a drafter would learn each in a row."""
    tasks: dict[str, list[Question]] = {}
    for question in questions:
        tasks.setdefault(question.task, []).append(replace(question, turns=question.turns[:turns]))
    for task, some in tasks.items():
        count = min(per_task or len(some), len(some))
        tasks[task] = [some[index * len(some) // count] for index in range(count)]
    return [q for row in itertools.zip_longest(*tasks.values()) for q in row if q is not None]
