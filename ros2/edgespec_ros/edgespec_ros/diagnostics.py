"""/diagnostics, from a thread of its own, so that a silent service delays no goal."""

import socket
import threading

from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus, KeyValue
from rclpy.node import Node

from edgespec_ros.client import Service
from edgespec_ros.health import read_health


class Diagnostics:
    def __init__(self, node: Node, service: Service, period_s: float) -> None:
        self._node, self._service, self._period_s = node, service, period_s
        self._publisher = node.create_publisher(DiagnosticArray, "/diagnostics", 10)
        self._closed, self._lock = threading.Event(), threading.Lock()
        threading.Thread(target=self._run, daemon=True).start()

    def close(self) -> None:
        with self._lock:
            self._closed.set()

    def _run(self) -> None:
        name = f"{self._node.get_fully_qualified_name().lstrip('/')}: service"
        while not self._closed.wait(self._period_s):
            health = read_health(self._service)
            status = DiagnosticStatus(
                level=getattr(DiagnosticStatus, health.level),
                name=name,
                message=health.message,
                hardware_id=socket.gethostname(),
                values=[KeyValue(key=key, value=value) for key, value in health.values.items()],
            )
            message = DiagnosticArray(status=[status])
            with self._lock:
                if not self._closed.is_set():
                    message.header.stamp = self._node.get_clock().now().to_msg()
                    self._publisher.publish(message)
