"""The peak memory of `edgespec run` at a full context, with the default drafter."""

from dataclasses import dataclass

from edgespec.backends.builder import Footprint
from edgespec.drafters.adaptive import AdaptiveRacer

# Python and its libraries, as measured with a tiny random model.
_INTERPRETER_BYTES = 75_000_000
# As measured with GPT-2's.
TOKENIZER_BYTES_PER_TOKEN = 330
# CUDA's context and TensorRT's libraries. This one is assumed.
_GPU_LIBRARY_BYTES = 300_000_000


@dataclass(frozen=True)
class Memory:
    weights_bytes: int
    kv_cache_bytes: int
    #: Activations, logits and scratch memory.
    working_bytes: int
    #: The interpreter and its libraries, the tokenizer, the drafter and its prior.
    process_bytes: int
    #: A vision encoder, with its values and its cache.
    vision_bytes: int
    #: Their sum.
    memory_bytes: int


def peak_memory(
    backend: Footprint, vocab_size: int, prior_bytes: int, vision_bytes: int, on_gpu: bool
) -> Memory:
    process = (
        _INTERPRETER_BYTES
        + (_GPU_LIBRARY_BYTES if on_gpu else 0)
        + TOKENIZER_BYTES_PER_TOKEN * vocab_size
        + AdaptiveRacer.memory_bytes(vocab_size)
        + prior_bytes
    )
    parts = backend.weights, backend.kv_cache, backend.working, process, vision_bytes
    return Memory(*parts, sum(parts))
