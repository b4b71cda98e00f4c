import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from edgespec.backends.base import Backend, Sampling
from edgespec.errors import BackendError
from edgespec.native import binding
from edgespec.tree import Predictions, Tree


class CpuBackend(Backend):
    name = "cpu"
    # The int8 activations of this many rows stay in L2 while the weights stream past.
    prefill_rows = 128

    def __init__(
        self,
        plan: bytes,
        weights: NDArray[np.uint8],
        *,
        cache_bits: int,
        isa: str,
        threads: int,
        context: int,
    ) -> None:
        self._model = binding.CpuModel(
            plan, weights, isa=isa, threads=threads, context=context, cache_bits=cache_bits
        )
        self.isa, self.threads, self.context = isa, threads, context
        self.vocab_size = self._model.vocab_size
        self.weight_bytes = weights.size
        self._first_logit_row = 0
        self._predictions: Predictions

    def prefill(self, tokens: Sequence[int], first_logit_row: int) -> Predictions:
        return self._step(tokens, None, first_logit_row)

    def verify(self, tree: Tree) -> Predictions:
        return self._step(tree.tokens, tree.parents, 0)

    def choose(
        self, row: int, sampling: Sampling, position: int, penalised: NDArray[np.int32]
    ) -> int:
        index = row - self._first_logit_row
        # Only now, because a draft that is never accepted must not stop the answer.
        if math.isnan(self._predictions.probabilities[index, 0]):
            raise BackendError(
                "The model computed a logit that is NaN or infinite, so no token was chosen; "
                "check the checkpoint's weights and export it again."
            )
        if sampling.temperature == 0 and penalised.size == 0:
            return int(self._predictions.ids[index, 0])
        record = binding.SamplingRecord(**vars(sampling))
        return binding.sample(self.logits(row), record, position, penalised)

    def logits(self, row: int) -> NDArray[np.float32]:
        return self._model.logits(row)

    def keep(self, path: Sequence[int]) -> None:
        self._model.keep(path)

    def rewind(self, length: int) -> None:
        self._model.rewind(length)

    def close(self) -> None:
        self._model.close()

    def stream_weights(self, streams: int) -> None:
        """Only reads the weights, as `streams` sequences per thread: a step's speed limit."""
        self._model.stream_weights(streams)

    def _step(
        self, tokens: Sequence[int], parents: Sequence[int] | None, first_logit_row: int
    ) -> Predictions:
        self._predictions = self._model.step(tokens, parents, first_logit_row)
        self._first_logit_row = first_logit_row
        return self._predictions
