"""The node's process."""

import signal
import sys
import threading
import time
from typing import Any

import rclpy
from rcl_interfaces.msg import ParameterDescriptor, SetParametersResult
from rclpy.exceptions import InvalidTopicNameException
from rclpy.executors import SingleThreadedExecutor
from rclpy.node import Node
from rclpy.signals import SignalHandlerOptions

from edgespec_ros.action import GenerateServer
from edgespec_ros.calls import Calls
from edgespec_ros.client import Service
from edgespec_ros.diagnostics import Diagnostics
from edgespec_ros.errors import NodeError
from edgespec_ros.parameters import FIXED, Parameters
from edgespec_ros.topics import hold_conversation, subscribe_camera

# Python handles a signal only between two waits of the executor.
_WAIT_S = 0.2


def main() -> None:
    # rclpy's own handlers would shut the context down before the goals have their results.
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    rclpy.init(signal_handler_options=SignalHandlerOptions.NO)
    node = Node("edgespec")
    try:
        _serve(node, stop)
    except (NodeError, InvalidTopicNameException) as error:
        node.get_logger().fatal(str(error))
        sys.exit(2)
    finally:
        node.destroy_node()
        rclpy.shutdown()


def _serve(node: Node, stop: threading.Event) -> None:
    parameters = _declare_parameters(node)
    service = Service(parameters.address, parameters.api_key())
    calls = Calls(service, subscribe_camera(node, parameters), parameters)

    def change(changes: list[Any]) -> Any:
        try:
            calls.parameters = calls.parameters.changed({one.name: one.value for one in changes})
        except NodeError as error:
            return SetParametersResult(successful=False, reason=str(error))
        return SetParametersResult(successful=True)

    node.add_on_set_parameters_callback(change)
    # The node holds it, through its callbacks.
    GenerateServer(node, calls)
    hold_conversation(node, calls)
    diagnostics = Diagnostics(node, service, parameters.diagnostics_period_s)
    executor = SingleThreadedExecutor()
    executor.add_node(node)
    while not stop.is_set():
        executor.spin_once(_WAIT_S)
    diagnostics.close()
    end = time.monotonic() + _WAIT_S
    while time.monotonic() < end:
        calls.stop_all("The node is stopping; try again when it is back.")
        executor.spin_once(0.02)
    calls.stop_all("The node has stopped.")


def _declare_parameters(node: Node) -> Parameters:
    values = {}
    for name, default in vars(Parameters()).items():
        descriptor = ParameterDescriptor(dynamic_typing=True, read_only=name in FIXED)
        values[name] = node.declare_parameter(name, default, descriptor).value
    return Parameters().changed(values)
