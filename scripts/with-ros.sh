#!/bin/sh
# Runs a command with build/ros, in namespaces that have no network but loopback, and a /dev/shm of
# their own. No other ROS graph is met, and whatever the command starts ends with it.
#
#   scripts/with-ros.sh python -m MODULE
set -eu

repository=$(cd "$(dirname "$0")/.." && pwd)
ros=$repository/build/ros
exec unshare --map-root-user --net --mount --pid --kill-child \
    env -i PATH="$ros/bin:/usr/sbin:/usr/bin:/sbin:/bin" LANG=C.UTF-8 OPENBLAS_NUM_THREADS=1 \
    AMENT_PREFIX_PATH="$ros" PYTHONPATH="$repository/ros2/edgespec_ros:$repository" \
    ROS_HOME=/dev/shm/ros ROS_AUTOMATIC_DISCOVERY_RANGE=LOCALHOST \
    sh -ec 'ip link set lo up; mount -t tmpfs tmpfs /dev/shm; exec "$@"' sh "$@"
