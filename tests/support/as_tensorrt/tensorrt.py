"""TensorRT-RTX under TensorRT's name. It has the same plugin interface, and builds with no GPU."""

from tensorrt_rtx import *  # noqa: F403

# Its own version numbers are of another series.
__version__ = "10.16.0"
