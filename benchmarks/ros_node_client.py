"""The half of benchmarks.ros_node that runs in the ROS environment: SOCKET PAIRS."""

import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import rclpy
from edgespec_interfaces.action import Generate
from rclpy.action import ActionClient

from edgespec_ros.client import Call, Service
from edgespec_ros.parameters import Parameters
from edgespec_ros.requests import Request

_REQUEST = Request("Name a kind of motor.", max_tokens=8, temperature=0.0)
_WARM_UP = 3


def _direct_ms(service: Service) -> float:
    start, arrivals = time.perf_counter(), list[float]()
    answer = Call(service).run(
        lambda: _REQUEST.body(Parameters(), None),
        lambda _: arrivals.append(time.perf_counter()),
        timeout_s=600,
    )
    if answer.error:
        sys.exit(answer.error)
    return (arrivals[0] - start) * 1000


def _through_node_ms(node: Any, client: Any) -> float:
    start, arrivals = time.perf_counter(), list[float]()
    goal = Generate.Goal(**vars(_REQUEST))
    accepted = client.send_goal_async(goal, lambda _: arrivals.append(time.perf_counter()))
    while not arrivals or not accepted.done():
        rclpy.spin_once(node)
    rclpy.spin_until_future_complete(node, accepted.result().get_result_async())
    return (arrivals[0] - start) * 1000


def main() -> None:
    address, pairs = sys.argv[1], int(sys.argv[2])
    program = Path(sys.prefix, "lib/edgespec_ros/node")
    process = subprocess.Popen([program, "--ros-args", "-p", f"address:={address}"])
    rclpy.init()
    node = rclpy.create_node("benchmark")
    client = ActionClient(node, Generate, "edgespec/generate")
    if not client.wait_for_server(timeout_sec=60):
        sys.exit("The node did not start.")
    service = Service(address)
    times = [(_direct_ms(service), _through_node_ms(node, client)) for _ in range(_WARM_UP + pairs)]
    process.terminate()
    direct, through = zip(*times[_WARM_UP:], strict=True)
    added = [b - a for a, b in zip(direct, through, strict=True)]
    print(f"First token, over the socket: median {statistics.median(direct):.1f} ms")
    print(f"First feedback, through the node: median {statistics.median(through):.1f} ms")
    print(
        f"The node adds: median {statistics.median(added):.1f} ms, 95th percentile "
        f"{statistics.quantiles(added, n=20, method='inclusive')[-1]:.1f} ms, of {pairs} pairs"
    )


if __name__ == "__main__":
    main()
