"""Another node, in the ROS environment. It starts ours, and talks to it as lines of JSON say.

A line in is a method of `Peer` and its keywords. A line out is something that it has heard.
"""

import base64
import json
import queue
import subprocess
import sys
import threading
from pathlib import Path

import rclpy
from diagnostic_msgs.msg import DiagnosticArray
from edgespec_interfaces.action import Generate
from edgespec_interfaces.msg import Turn
from rcl_interfaces.srv import SetParameters
from rclpy.action import ActionClient
from rclpy.parameter import Parameter
from rclpy.qos import QoSProfile, qos_profile_sensor_data
from sensor_msgs.msg import CompressedImage, Image
from std_msgs.msg import Empty, String

PREFIX = Path(sys.prefix)
LOCK = threading.Lock()


def tell(kind, **fields):
    with LOCK:
        print(json.dumps({"kind": kind} | fields), flush=True)


def teller(kind):
    return lambda message: tell(kind, text=message.data)


def fields_of(message):
    return {name: getattr(message, name) for name in message.get_fields_and_field_types()}


class Undeletable(dict):
    def __delitem__(self, key):
        pass


class Peer:
    def __init__(self):
        self.node = node = rclpy.create_node("peer")
        self.goals, self.process = {}, None
        deep = QoSProfile(depth=1024)
        self.action = ActionClient(
            node, Generate, "edgespec/generate", feedback_sub_qos_profile=deep
        )
        # rclpy would drop the feedback that a result overtakes.
        self.action._feedback_callbacks = Undeletable()
        self.setter = node.create_client(SetParameters, "edgespec/set_parameters")
        self.question = node.create_publisher(String, "edgespec/question", 10)
        self.resetter = node.create_publisher(Empty, "edgespec/reset", 10)
        self.cameras = {
            kind: node.create_publisher(kind, topic, qos_profile_sensor_data)
            for kind, topic in [(Image, "camera/raw"), (CompressedImage, "camera/compressed")]
        }
        for name in ("sentence", "answer", "error"):
            node.create_subscription(String, f"edgespec/{name}", teller(name), deep)
        node.create_subscription(DiagnosticArray, "/diagnostics", self.hear_diagnostics, 10)

    def hear_diagnostics(self, message):
        (status,) = message.status
        values = {pair.key: pair.value for pair in status.values}
        level = ord(status.level)
        tell("diagnostics", level=level, name=status.name, message=status.message, values=values)

    def start(self, flags):
        """As the launch file does."""
        defaults = PREFIX / "share/edgespec_ros/config/edgespec.yaml"
        command = [PREFIX / "lib/edgespec_ros/node", "--ros-args", "--params-file", defaults]
        self.process = self.run([*command, *flags], "node")

    def run(self, command, name):
        process = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )

        def report():
            output, _ = process.communicate()
            tell("exit", name=name, status=process.returncode, output=output)

        threading.Thread(target=report, daemon=True).start()
        return process

    def look(self):
        heard = [self.question, self.resetter]
        is_met = self.action.server_is_ready() and self.setter.service_is_ready()
        tell("look", is_met=is_met and all(one.get_subscription_count() for one in heard))

    def signal(self, number):
        self.process.send_signal(number)

    def goal(self, name, history=(), **fields):
        turns = [Turn(role=role, content=content) for role, content in history]

        def on_feedback(message):
            tell("feedback", name=name, **fields_of(message.feedback))

        def on_result(future):
            tell(
                "result",
                name=name,
                status=future.result().status,
                **fields_of(future.result().result),
            )

        def on_accepted(future):
            self.goals[name] = future.result()
            self.goals[name].get_result_async().add_done_callback(on_result)
            tell("accepted", name=name)

        sent = self.action.send_goal_async(Generate.Goal(history=turns, **fields), on_feedback)
        sent.add_done_callback(on_accepted)

    def cancel(self, name):
        self.goals[name].cancel_goal_async()

    def ask(self, text):
        self.question.publish(String(data=text))

    def reset(self):
        self.resetter.publish(Empty())

    def show(self, data, **fields):
        kind = Image if "encoding" in fields else CompressedImage
        self.cameras[kind].publish(kind(data=base64.b64decode(data), **fields))

    def set(self, name, value):
        request = SetParameters.Request(
            parameters=[Parameter(name, value=value).to_parameter_msg()]
        )
        self.setter.call_async(request).add_done_callback(
            lambda future: tell("set", **fields_of(future.result().results[0]))
        )


def main():
    rclpy.init()
    peer, orders = Peer(), queue.SimpleQueue()

    def obey():
        while not orders.empty():
            method, keywords = json.loads(orders.get())
            getattr(peer, method)(**keywords)

    def read():
        for line in sys.stdin:
            orders.put(line)
            guard.trigger()
        rclpy.shutdown()

    guard = peer.node.create_guard_condition(obey)
    threading.Thread(target=read, daemon=True).start()
    rclpy.spin(peer.node)


main()
