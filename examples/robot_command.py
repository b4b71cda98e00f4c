"""Turns the text of a spoken request into a command that a robot can act on.

python examples/robot_command.py "Bring me the red cup, slowly."
"""

import sys
from typing import Literal

from openai import OpenAI
from pydantic import BaseModel


class Command(BaseModel):
    action: Literal["fetch", "go_to", "stop"]
    item: Literal["cup", "book", "keys", "none"]
    room: Literal["kitchen", "office", "hall", "here"]
    speed: Literal["slow", "normal", "fast"]


# The schema fixes the answer's form. What the fields mean has to be in the prompt.
INSTRUCTIONS = """Turn the request into a robot command, as JSON.

Get my book from the office, quickly.
{"action": "fetch", "item": "book", "room": "office", "speed": "fast"}
Drive to the hall.
{"action": "go_to", "item": "none", "room": "hall", "speed": "normal"}
Halt!
{"action": "stop", "item": "none", "room": "here", "speed": "normal"}"""


def understand(client: OpenAI, request: str) -> Command:
    answer = client.chat.completions.parse(
        model="local",
        messages=[
            {"role": "system", "content": INSTRUCTIONS},
            {"role": "user", "content": request},
        ],
        response_format=Command,
        temperature=0,
    )
    command = answer.choices[0].message.parsed
    assert command is not None
    return command


if __name__ == "__main__":
    print(understand(OpenAI(base_url="http://localhost:8000/v1", api_key="none"), sys.argv[1]))
