"""The side of `edgespec train` that runs the target. The side with torch is the exporter's."""
