"""The graph as stock ONNX operators: a second opinion that shares no kernel with ours."""
