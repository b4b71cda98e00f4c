"""The one error that goals, topics and the log report."""


class NodeError(Exception):
    """Its message is one sentence, with the cause and the remedy."""
