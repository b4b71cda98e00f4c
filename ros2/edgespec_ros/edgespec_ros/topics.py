"""The topics of the camera and of the conversation."""

from rclpy.node import Node
from rclpy.qos import QoSProfile, ReliabilityPolicy
from rclpy.serialization import deserialize_message
from sensor_msgs.msg import CompressedImage, Image
from std_msgs.msg import Empty, String

from edgespec_ros.calls import Calls
from edgespec_ros.camera import Camera
from edgespec_ros.conversation import OUTPUTS, Conversation
from edgespec_ros.frames import url_of_compressed, url_of_raw
from edgespec_ros.parameters import Parameters

_DEPTH = 100


def subscribe_camera(node: Node, parameters: Parameters) -> Camera:
    kind, to_url = (
        (Image, url_of_raw) if parameters.image_topic else (CompressedImage, url_of_compressed)
    )
    topic = parameters.image_topic or parameters.compressed_image_topic
    camera = Camera(topic, kind.__name__, lambda data: to_url(deserialize_message(data, kind)))
    if camera.is_on:
        # Best effort matches every publisher.
        quality = QoSProfile(depth=1, reliability=ReliabilityPolicy.BEST_EFFORT)
        node.create_subscription(kind, topic, camera.keep, quality, raw=True)
    return camera


def hold_conversation(node: Node, calls: Calls) -> None:
    publishers = {name: node.create_publisher(String, f"~/{name}", _DEPTH) for name in OUTPUTS}

    def publish(name: str, text: str) -> None:
        if name == "error":
            node.get_logger().warning(f"A question is not answered. {text}")
        publishers[name].publish(String(data=text))

    conversation = Conversation(calls, publish)
    node.create_subscription(String, "~/question", lambda got: conversation.ask(got.data), _DEPTH)
    node.create_subscription(Empty, "~/reset", lambda _: conversation.reset(), _DEPTH)
