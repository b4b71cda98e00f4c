"""/v1/responses."""

from fastapi import FastAPI, Request
from starlette.responses import Response

from edgespec.server.conversations import Conversations
from edgespec.server.job_response import Json
from edgespec.server.refusals import ApiError
from edgespec.server.routes.answers import answer_steps, make_generation
from edgespec.server.routes.jobs import queued
from edgespec.server.routes.protocol import ANSWERS
from edgespec.server.routes.responses.bodies import ResponseBodies
from edgespec.server.routes.responses.request import ResponseRequest
from edgespec.server.scheduler import Job, Steps
from edgespec.server.state import State
from edgespec.text.truncation import without


def add_routes(app: FastAPI, state: State) -> None:
    conversations = Conversations()

    def earlier_messages(caller: str, name: str | None) -> list[Json]:
        if (messages := [] if name is None else conversations.get(caller, name)) is None:
            raise ApiError(
                404,
                "previous_response_not_found",
                "The previous response is unknown: it is another caller's, was not stored, or has "
                "been forgotten; send the whole conversation as input.",
                "previous_response_id",
            )
        return messages

    @app.post("/v1/responses", responses=ANSWERS)
    async def responses(request: ResponseRequest, http: Request) -> Response:
        def prepare(job: Job) -> tuple[Steps, ResponseBodies]:
            caller = http.state.peer.caller(request.caller_labels())
            previous, hold = request.previous_response_id, http.state.hold
            if previous:
                hold(conversations.size(caller, previous))
            messages = earlier_messages(caller, previous) + request.messages()
            chat = request.as_chat(messages)
            turns, keywords = chat.turns(), chat.keywords()
            generation = make_generation(state, turns, keywords, hold)
            if keywords.get("logprobs") is not None:
                state.model.input_processor.grammars.token_bytes(0)  # it must fail now, if at all

            def store(name: str, answer: Json) -> bool:
                # Of the turns, which hold the fetched images; the instructions are not kept.
                kept = without(turns[-len(messages) :], generation.dropped_messages)
                return request.store is not False and conversations.add(
                    caller, name, [*kept, answer]
                )

            bodies = ResponseBodies(state, request, generation, store)
            return answer_steps(state, generation, job, caller, streams=bodies.streams), bodies

        return await queued(state, request, prepare)
