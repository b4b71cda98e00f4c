"""A checkpoint's JSON files."""

from pathlib import Path
from typing import Any

from edgespec.errors import first_line
from edgespec.typed_json import parse_json
from edgespec_export.refusals import damaged_file, missing_file


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = parse_json(path.read_bytes())
    except FileNotFoundError as error:
        raise missing_file(path) from error
    except (OSError, ValueError) as error:
        raise damaged_file(path, first_line(error)) from error
    if not isinstance(value, dict):
        raise damaged_file(path, "it is not a JSON object")
    return value
