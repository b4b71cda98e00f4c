"""Turns a camera frame into a command that a robot can act on.

edgespec serve HuggingFaceTB/SmolVLM-256M-Instruct
python examples/camera_command.py frame.jpg
"""

import base64
import sys
from pathlib import Path
from typing import Literal

from openai import OpenAI
from pydantic import BaseModel


class Sight(BaseModel):
    colour: Literal["red", "green", "blue", "yellow"]
    shape: Literal["circle", "square"]


class Command(BaseModel):
    action: Literal["pick"] = "pick"
    item: Sight
    bin: Literal["left", "right"]


QUESTION = "What colour and shape is the object? Answer as JSON."


def decide(client: OpenAI, jpeg: bytes) -> Command:
    url = "data:image/jpeg;base64," + base64.b64encode(jpeg).decode()
    answer = client.chat.completions.parse(
        model="local",
        messages=[
            {
                "role": "user",
                "content": [
                    {"type": "image_url", "image_url": {"url": url}},
                    {"type": "text", "text": QUESTION},
                ],
            }
        ],
        response_format=Sight,
        temperature=0,
    )
    sight = answer.choices[0].message.parsed
    assert sight is not None
    # A small model tells what it sees far better than it follows rules, so those stay in code.
    return Command(item=sight, bin="left" if sight.colour == "red" else "right")


if __name__ == "__main__":
    local = OpenAI(base_url="http://localhost:8000/v1", api_key="none")
    print(decide(local, Path(sys.argv[1]).read_bytes()))
