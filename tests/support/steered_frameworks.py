"""As a program: the lines of benchmarks/frameworks.py against a steered server, as JSON.

The model answers well, except that it guesses the weather and misreads the battery.
"""

import contextlib
import io
import json
import sys
from pathlib import Path

from benchmarks import frameworks

URL, CONTROL = sys.argv[1:]
PLACE = {"city": "Paris", "country": "France"}


def say(text):
    Path(CONTROL).write_text(f"say {text}")


def call_of(name, arguments):
    return f"<tool_call>[{json.dumps({'name': name, 'arguments': arguments})}]</tool_call>"


class Calls(list):
    def append(self, argument):
        super().append(argument)
        say("Room 17.")


def steered(ask, typed):
    words = {
        "find_exhibit": call_of("find_exhibit", {"name": "helmet"}),
        "check_battery": call_of("check_battery", {"robot": "Rover"}),
        "get_weather": "23 degrees.",
    }

    def asking(question, kind, tools):
        say(words[tools[0].__name__] if tools else "Paris." if kind is str else typed)
        return ask(question, kind, tools)

    return asking


frameworks._calls = Calls()
frameworks.running_server = lambda *_: contextlib.nullcontext((URL, None))
frameworks.with_pydantic_ai = steered(frameworks.with_pydantic_ai, call_of("final_result", PLACE))
frameworks.with_agents = steered(frameworks.with_agents, json.dumps(PLACE))
sys.argv[1:] = ["unused"]
with contextlib.redirect_stdout(io.StringIO()) as output:
    frameworks.main()
json.dump(output.getvalue().splitlines(), sys.stdout)
