"""A ROS 2 client of the edgespec service. It does not import edgespec itself."""
