"""Refuses a head whose sizes show that it was made for another target."""

from edgespec.bundle.target import Target
from edgespec.errors import ExportError
from edgespec_export.heads.checkpoint import HeadCheckpoint

# A bundle leaves out the rows that pad a vocabulary. Qwen2.5 has 399 of them.
MOST_PADDING = 512


def check_fit(checkpoint: HeadCheckpoint, target: Target, width: int) -> None:
    settings = checkpoint.settings
    if width != target.hidden_size:
        raise other_target(checkpoint, target, f"a width of {width}", target.hidden_size)
    layers = settings.count("num_target_layers", target.layers)
    if layers != target.layers:
        raise other_target(checkpoint, target, f"{layers} layers", target.layers)
    check_vocabulary(checkpoint, target, settings.count("vocab_size", target.vocab_size))


def check_vocabulary(checkpoint: HeadCheckpoint, target: Target, size: int) -> None:
    if not 0 <= size - target.vocab_size <= MOST_PADDING:
        raise other_target(checkpoint, target, f"a vocabulary of {size}", target.vocab_size)


def other_target(checkpoint: HeadCheckpoint, target: Target, what: str, own: object) -> ExportError:
    return ExportError(
        f"{checkpoint.name} was made for {checkpoint.settings.target_name}, with {what}, but "
        f"{target.name} has {own}; give that model's bundle as --for, or make a head for this "
        "one with `edgespec train`."
    )
