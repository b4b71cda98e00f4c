"""The names in a lowered encoder, which running it needs without onnx."""

MODEL_FILE = "encoder.onnx"


def input_name(name: str) -> str:
    return f"in.{name}"


def output_name(name: str) -> str:
    return f"out.{name}"
