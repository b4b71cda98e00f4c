"""Turns a request into a checked command, through the ROS 2 node.

ros2 launch edgespec_ros edgespec.launch.xml
python3 examples/ros_command.py "Stop!"
"""

import json
import sys

import rclpy
from edgespec_interfaces.action import Generate
from rclpy.action import ActionClient

SCHEMA = {
    "type": "object",
    "properties": {"action": {"enum": ["forward", "back", "stop"]}},
    "required": ["action"],
    "additionalProperties": False,
}

rclpy.init()
node = rclpy.create_node("commander")
client = ActionClient(node, Generate, "edgespec/generate")
if not client.wait_for_server(timeout_sec=30):
    sys.exit("The node edgespec is not running; launch it.")

goal = Generate.Goal(
    system_prompt="Give the robot's action for this request, as JSON.",
    prompt=sys.argv[1],
    schema=json.dumps(SCHEMA),
    priority=-1,
)
accepted = client.send_goal_async(goal)
rclpy.spin_until_future_complete(node, accepted)
ended = accepted.result().get_result_async()
rclpy.spin_until_future_complete(node, ended)
result = ended.result().result
if result.error:
    sys.exit(result.error)
print(json.loads(result.text))
