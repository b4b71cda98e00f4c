"""Choosing a step's tokens on the device. kernels/cuda/sampler.cuh has the method."""

import math
from typing import Any

import numpy as np

from edgespec.backends.cuda import arguments
from edgespec.backends.cuda.device import Device, Launch
from edgespec.backends.cuda.layout import SPAN, divide_up
from edgespec.backends.cuda.operands import Scratch
from edgespec.sampling import Rule
from edgespec.tree import MAX_TREE_ROWS, Tree

_USE_MARK, _SEEN_MARK = 256, 1
_SURVEY_SPANS = 16
_LARGEST_TOP_P = float(np.nextafter(np.float32(1), np.float32(0)))


def _deal_scratch(scratch: Scratch, vocab_size: int) -> dict[str, int]:
    spans = divide_up(vocab_size, SPAN)
    sizes = {
        "masks": MAX_TREE_ROWS * spans * SPAN // 8,
        "adjustments": 8 * spans * SPAN,
        "summaries": 16 * MAX_TREE_ROWS * spans,
        "candidates": 8 * vocab_size,
    }
    return {name: scratch.take(size) for name, size in sizes.items()}


def chooser_scratch_bytes(vocab_size: int) -> int:
    scratch = Scratch(0)
    _deal_scratch(scratch, vocab_size)
    return scratch.used_bytes


class Chooser:
    """Its kernels end every graph, and do nothing in a step without a rule."""

    def __init__(
        self, device: Device, vocab_size: int, context: int, scratch: int, **addresses: int
    ) -> None:
        """`addresses` are those of the step, the logits, the predictions and the path."""
        self._device, self._vocab_size = device, vocab_size
        self._at = addresses | _deal_scratch(Scratch(scratch), vocab_size)
        self._spans = divide_up(vocab_size, SPAN)
        # A bias for every token; and a use and a mark for every token of the history.
        entries = vocab_size + 2 * min(context, vocab_size)
        self._lists = device.allocate_pinned(8 * entries).view(np.int32).reshape(entries, 2)
        self._at["lists"] = device.allocate(self._lists.nbytes)
        mask_bytes = self._spans * SPAN // 8
        self._masks = device.allocate_pinned(MAX_TREE_ROWS * mask_bytes).reshape(-1, mask_bytes)

    def launches(self, rows: int, overlaps: bool, masked_rows: int = 0) -> list[Launch]:
        """In a graph, or after the upload of the masks of `masked_rows`, a bit each."""
        at, has_masks = self._at, bool(masked_rows)
        choice = arguments.ChoiceArguments(
            step=arguments.StepView(at["step"], rows),
            masks=at["masks"] if has_masks else 0,
            open_rows=masked_rows or 2**64 - 1,
            vocab_size=self._vocab_size,
            most_entries=len(self._lists),
            **{name: at[name] for name in ("logits", "lists", "adjustments", "summaries")},
        )
        accept = arguments.AcceptArguments(choice, at["predictions"], at["candidates"], at["path"])
        # A prompt's chunk chooses only after its last row.
        grid = (divide_up(self._spans, _SURVEY_SPANS), rows if rows <= MAX_TREE_ROWS else 1, 1)
        return [
            Launch(
                "survey", grid, 256, 8 * _SURVEY_SPANS * SPAN, choice, overlaps and not has_masks
            ),
            Launch("accept", (1, 1, 1), 256, 2 * 8 * 8 + 16, accept, overlaps),
        ]

    def describe(self, rule: Rule | None, root: int) -> Any:
        """The rule as the Step holds it. Enqueues the upload of its lists."""
        if rule is None:
            return arguments.Rule(root=-1)
        sampling, biases, marks = rule.sampling, 0, 0
        if rule.is_adjusted:
            values = np.fromiter(rule.logit_bias.values(), np.float32)
            biases = self._list(0, list(rule.logit_bias), values.view(np.int32))
            uses = _USE_MARK * np.fromiter(rule.uses.values(), np.int32)
            marks = self._list(biases, list(rule.uses), uses)
            marks += self._list(biases + marks, rule.penalised, _SEEN_MARK)
        if biases + marks:
            self._device.upload(self._at["lists"], self._lists[: biases + marks])
        return arguments.Rule(
            seed=sampling.seed,
            root=root,
            position=rule.position,
            is_greedy=sampling.temperature == 0,
            top_k=sampling.top_k,
            inverse_temperature=1 / min(max(sampling.temperature, 1e-30), 1e30),
            top_p=1 if sampling.top_p == 1 else min(sampling.top_p, _LARGEST_TOP_P),
            log_min_p=math.log(sampling.min_p) if sampling.min_p > 0 else -math.inf,
            repetition_penalty=sampling.repetition_penalty,
            presence_penalty=rule.presence_penalty,
            frequency_penalty=rule.frequency_penalty,
            is_adjusted=rule.is_adjusted,
            biases=biases,
            marks=marks,
            is_masked=rule.masks is not None,
        )

    def choose_under_masks(self, rule: Rule, tree: Tree, rows: int, overlaps: bool) -> None:
        """After the graph's launch, so that the host computes the masks while the GPU works."""
        assert rule.masks
        open_rows = 0
        for row, mask in enumerate(rule.masks(tree)):
            if mask is not None:
                self._masks[row, : mask.size] = mask
                open_rows |= 1 << row
        self._device.upload(self._at["masks"], self._masks[: open_rows.bit_length()])
        for launch in self.launches(rows, overlaps, open_rows):
            self._device.launch(launch)

    def _list(self, start: int, tokens: Any, values: Any) -> int:
        entries = self._lists[start : start + len(tokens)]
        entries[:, 0], entries[:, 1] = tokens, values
        return len(tokens)
