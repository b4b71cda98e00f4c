"""Real frameworks, unmodified, against a real server process."""

import subprocess
import sys

import pytest

from edgespec_export import export_bundle
from tests.support import checkpoints, sharing, versions
from tests.support.server import Server
from tests.support.targets import REPOSITORY

pytestmark = pytest.mark.exhaustive

FRAMEWORKS = [
    "langchain-openai==1.8.11",
    "pydantic-ai-slim[openai]==2.84.0",
    "openai-agents==0.30.0",
]


@pytest.fixture(scope="module")
def frameworks():
    """Apart from the locked environment, which their many dependencies would double."""

    def install(folder):
        partial = folder.with_suffix(".partial")
        pip = [sys.executable, "-m", "pip", "install", "-q", "--no-compile", "--upgrade"]
        subprocess.run([*pip, "--target", partial, *FRAMEWORKS], check=True)
        partial.rename(folder)

    return sharing.made_once(REPOSITORY / "build" / "frameworks", install)


@pytest.fixture(scope="module")
def roomy_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clients")
    model = checkpoints.random_model("llama", max_position_embeddings=4096)
    export_bundle(str(checkpoints.save(folder / "model", model)), folder / "bundle")
    with Server(folder, folder / "bundle") as server:
        yield server


@pytest.mark.parametrize("framework", ["openai", "langchain", "pydantic_ai", "agents"])
def test_a_tool_loop_ends_with_a_typed_answer(frameworks, roomy_server, framework):
    arguments = framework, f"{roomy_server.url}/v1", roomy_server.folder / "control"
    result = versions.run_module("tests.support.clients", frameworks, [], *arguments)
    assert result == {"moves": [2], "report": {"arrived": True, "speed": 0.9}}


@pytest.mark.parametrize("framework", ["pydantic_ai_defaults", "agents_defaults"])
def test_with_only_the_base_url_they_use_responses(frameworks, roomy_server, framework):
    """Text too: whole, streamed, and after a history."""
    test_a_tool_loop_ends_with_a_typed_answer(frameworks, roomy_server, framework)


def test_the_benchmark_passes_only_right_answers_that_used_their_tool(frameworks, roomy_server):
    arguments = roomy_server.url, roomy_server.folder / "control"
    lines = versions.run_module("tests.support.steered_frameworks", frameworks, [], *arguments)
    verdicts = ["text: pass, 0", "typed output: pass, 0", "tool loop: pass, 1"]
    verdicts += ["tool loop: FAIL, 1", "tool loop: FAIL, 0"]
    assert [line.partition(" calls, ")[0] for line in lines] == [
        f"{name}, {verdict}" for name in ("pydantic-ai", "openai-agents") for verdict in verdicts
    ]
