"""Whether a trained model answers pydantic-ai and openai-agents, with only the base URL set.

Install the two first; `tests/server/test_clients.py` has their versions.
"""

import argparse
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import agents
import pydantic
import pydantic_ai

from benchmarks.serving import running_server

_calls: list[str] = []


class Place(pydantic.BaseModel):
    city: str
    country: str


def find_exhibit(name: str) -> str:
    """Says where an exhibit is."""
    _calls.append(name)
    return "It is in room 17."


def check_battery(robot: str) -> str:
    """Gives the charge of a robot's battery."""
    _calls.append(robot)
    return "64 percent"


def get_weather(city: str) -> str:
    """Gets the current weather in a city."""
    _calls.append(city)
    return "sunny, 23 degrees"


Tools = list[Callable[[str], str]]
#: The kind of task, the question, the type of the answer, the tools, and what the answer must say.
_TASKS: list[tuple[str, str, type, Tools, str]] = [
    ("text", "What is the capital of France? Answer in one sentence.", str, [], "Paris"),
    ("typed output", "Where is the Eiffel Tower?", Place, [], "Paris"),
    ("tool loop", "Where is the Roman helmet?", str, [find_exhibit], "17"),
    ("tool loop", "Check the battery of the robot Rover.", str, [check_battery], "64"),
    ("tool loop", "What is the weather in Paris?", str, [get_weather], "23"),
]


def with_pydantic_ai(question: str, kind: type, tools: Tools) -> Any:
    agent = pydantic_ai.Agent("openai:local", output_type=kind, tools=tools)
    return agent.run_sync(question).output


def with_agents(question: str, kind: type, tools: Tools) -> Any:
    agent = agents.Agent("guide", output_type=kind, tools=list(map(agents.function_tool, tools)))
    return agents.Runner.run_sync(agent, question).final_output


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--threads", type=int)
    given = parser.parse_args()
    flags = [f"--threads={given.threads}"] if given.threads else []
    # It would send the conversations to OpenAI.
    agents.set_tracing_disabled(True)
    # The context ends an answer that runs on.
    with running_server(given.bundle, "--no-record", "--context=384", *flags) as (url, _):
        os.environ |= {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": "none"}
        for name, ask in {"pydantic-ai": with_pydantic_ai, "openai-agents": with_agents}.items():
            for task, question, kind, tools, word in _TASKS:
                _calls.clear()
                try:
                    answer = ask(question, kind, tools)
                except Exception as error:
                    print(f"{name}, {task}: FAIL, {error!r:.200}", flush=True)
                    continue
                passes = word in str(answer) and bool(_calls) == bool(tools)
                verdict = "pass" if passes else "FAIL"
                print(f"{name}, {task}: {verdict}, {len(_calls)} calls, {answer!r:.80}", flush=True)


if __name__ == "__main__":
    main()
