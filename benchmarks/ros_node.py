"""What the ROS 2 node adds to the first token.

    make ros; python -m benchmarks.ros_node BUNDLE

The same question goes in turns straight to the service's socket, and as a goal through the node.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

from benchmarks.serving import running_server

_WITH_ROS = Path(__file__).parents[1] / "scripts/with-ros.sh"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--pairs", type=int, default=200)
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        flags = [f"--socket={folder}/api", f"--threads={options.threads}", "--no-record"]
        with running_server(options.bundle, *flags) as (address, _):
            client = ["python", "-m", "benchmarks.ros_node_client", address, str(options.pairs)]
            print(subprocess.check_output([_WITH_ROS, *client], text=True), end="")


if __name__ == "__main__":
    main()
