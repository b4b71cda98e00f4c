"""The Generate action."""

import itertools
from typing import Any

from edgespec_interfaces.action import Generate
from rclpy.action import ActionServer, CancelResponse
from rclpy.node import Node
from rclpy.qos import QoSProfile
from rclpy.task import Future

from edgespec_ros.calls import Calls
from edgespec_ros.client import Answer, Call
from edgespec_ros.requests import Request

# Pieces can come faster than a reader acknowledges them, and the default queue holds ten.
_FEEDBACK_DEPTH = 1024


class GenerateServer:
    def __init__(self, node: Node, calls: Calls) -> None:
        self._node, self._calls = node, calls
        self._by_goal: dict[bytes, Call] = {}
        self._server = ActionServer(
            node,
            Generate,
            "~/generate",
            self._execute,
            cancel_callback=self._cancel,
            feedback_pub_qos_profile=QoSProfile(depth=_FEEDBACK_DEPTH),
        )

    async def _execute(self, handle: Any) -> Any:
        answer = Answer() if handle.is_cancel_requested else await self._answer(handle)
        if handle.is_cancel_requested:
            answer.finish_reason = "cancelled"
            handle.canceled()
        elif answer.error:
            self._node.get_logger().warning(f"A goal is aborted. {answer.error}")
            handle.abort()
        else:
            handle.succeed()
        return Generate.Result(**vars(answer))

    async def _answer(self, handle: Any) -> Answer:
        goal, executor, indices = handle.request, self._node.executor, itertools.count()
        finished = Future(executor=executor)

        def on_text(text: str) -> None:
            handle.publish_feedback(Generate.Feedback(text=text, index=next(indices)))

        def on_answer(answer: Answer) -> None:
            finished.set_result(answer)
            # Or the executor would look at this coroutine only with its next message.
            executor.wake()

        request = Request(
            goal.prompt,
            goal.system_prompt,
            [(turn.role, turn.content) for turn in goal.history],
            goal.priority,
            goal.schema,
            goal.max_tokens,
            goal.temperature,
        )
        self._by_goal[_id(handle)] = self._calls.start(request, goal.with_image, on_text, on_answer)
        answer: Answer = await finished
        del self._by_goal[_id(handle)]
        return answer

    def _cancel(self, handle: Any) -> Any:
        if call := self._by_goal.get(_id(handle)):
            call.stop()
        return CancelResponse.ACCEPT


def _id(handle: Any) -> bytes:
    return bytes(handle.goal_id.uuid)
