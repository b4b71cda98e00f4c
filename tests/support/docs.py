"""The examples in the docs."""

import re

from tests.support.targets import REPOSITORY


def example(page, heading, language=r"\w+"):
    """The first one under that heading."""
    _, section = re.split(f"\n#+ {heading}\n", (REPOSITORY / "docs" / page).read_text())
    return re.search(f"```{language}\n(.*?)```", section, re.DOTALL)[1]
