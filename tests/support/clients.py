"""As a program: one framework's typed answer and tool loop, against a steered server, as JSON."""

import asyncio
import json
import os
import sys
from pathlib import Path

import pydantic

FRAMEWORK, URL, CONTROL = sys.argv[1:]
MOVES = []


class Report(pydantic.BaseModel):
    arrived: bool
    speed: float = pydantic.Field(ge=0, lt=1)


def call_of(name, arguments):
    return f"<tool_call>[{json.dumps({'name': name, 'arguments': arguments})}]</tool_call>"


def say(text):
    Path(CONTROL).write_text(f"say {text}")


REPORT = {"arrived": True, "speed": 0.9}
# pydantic-ai takes a typed answer as the arguments of a tool.
LAST_WORDS = call_of("final_result", REPORT) if "pydantic_ai" in FRAMEWORK else json.dumps(REPORT)


def move(metres: int) -> str:
    """Drives forward."""
    MOVES.append(metres)
    say(LAST_WORDS)
    return "done"


def with_openai():
    import openai

    class Move(pydantic.BaseModel):
        metres: int

    client, messages = (
        openai.OpenAI(base_url=URL, api_key="none"),
        [{"role": "user", "content": "Go"}],
    )
    tools = [openai.pydantic_function_tool(Move, name="move")]
    while True:
        answer = client.chat.completions.parse(
            model="local", messages=messages, tools=tools, response_format=Report
        )
        messages.append(message := answer.choices[0].message)
        if not message.tool_calls:
            return message.parsed
        for call in message.tool_calls:
            result = move(call.function.parsed_arguments.metres)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


def with_langchain():
    from langchain_core.messages import HumanMessage
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    chat, messages = ChatOpenAI(base_url=URL, api_key="none", model="local"), [HumanMessage("Go")]
    moving = tool(move)
    while (message := chat.bind_tools([moving]).invoke(messages)).tool_calls:
        messages += [message, *map(moving.invoke, message.tool_calls)]
    return chat.with_structured_output(Report).invoke(messages)


def with_pydantic_ai():
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    model = OpenAIChatModel("local", provider=OpenAIProvider(base_url=URL, api_key="none"))
    return Agent(model, output_type=Report, tools=[move]).run_sync("Go").output


def with_agents():
    import agents
    import openai

    # It would send traces to OpenAI.
    agents.set_tracing_disabled(True)
    client = openai.AsyncOpenAI(base_url=URL, api_key="none")
    model = agents.OpenAIChatCompletionsModel("local", client)
    tools = [agents.function_tool(move)]
    robot = agents.Agent(
        "robot", instructions="Drive.", model=model, tools=tools, output_type=Report
    )
    return agents.Runner.run_sync(robot, "Go").final_output


def with_pydantic_ai_defaults():
    from pydantic_ai import Agent

    agent = Agent("openai:local", instructions="Drive.", output_type=Report, tools=[move])
    run = agent.run_sync("Go")
    say("Hello there.")
    talker = Agent("openai:local")
    assert talker.run_sync("Hi", message_history=run.all_messages()).output == "Hello there."
    assert "".join(talker.run_stream_sync("Hi").stream_text(delta=True)) == "Hello there."
    return run.output


def with_agents_defaults():
    import agents

    agents.set_tracing_disabled(True)
    tools = [agents.function_tool(move)]
    robot = agents.Agent("robot", instructions="Drive.", tools=tools, output_type=Report)
    run = agents.Runner.run_sync(robot, "Go")
    say("Hello there.")
    talker = agents.Agent("talker")
    again = agents.Runner.run_sync(talker, "Hi", previous_response_id=run.last_response_id)

    async def streamed():
        asked = [*run.to_input_list(), {"role": "user", "content": "Hi"}]
        async for event in agents.Runner.run_streamed(talker, asked).stream_events():
            if getattr(getattr(event, "data", None), "type", "") == "response.output_text.delta":
                yield event.data.delta

    async def joined():
        return "".join([piece async for piece in streamed()])

    assert (
        again.final_output
        == asyncio.get_event_loop().run_until_complete(joined())
        == "Hello there."
    )
    return run.final_output


os.environ |= {"OPENAI_BASE_URL": URL, "OPENAI_API_KEY": "none"}
say(call_of("move", {"metres": 2}))
report = globals()[f"with_{FRAMEWORK}"]()
json.dump({"moves": MOVES, "report": report.model_dump()}, sys.stdout)
