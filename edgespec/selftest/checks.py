"""Each operator against its definition, then a whole model, draft heads and speculation."""

import contextlib
import functools
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from edgespec.backends.base import KV_BLOCK_TOKENS, Backend
from edgespec.backends.builder import Builder, Sharing
from edgespec.backends.check import chooses_as_the_host
from edgespec.bundle.graph import Taps
from edgespec.bundle.ops import TreeAttention
from edgespec.bundle.tensors import WEIGHT_BITS
from edgespec.decoding.generation import Generation
from edgespec.decoding.loop import Decoder
from edgespec.decoding.options import GenerationOptions
from edgespec.decoding.tree_size import TreeSizer
from edgespec.drafters.base import Drafter
from edgespec.drafters.plain import NoDrafter
from edgespec.drafters.racer import Racer
from edgespec.sampling import Sampling
from edgespec.selftest.compare import compare, compare_blocks
from edgespec.selftest.compare_programs import (
    compare_borrower,
    compare_program,
    compare_reader,
    compare_taps,
)
from edgespec.selftest.operator_cases import FEW_TOKENS, SMALL_EXPERTS, WINDOW, operator_cases
from edgespec.selftest.random_layers import kv_caches
from edgespec.selftest.random_model import RandomModel
from edgespec.selftest.random_program import like_assistant, like_eagle, like_kangaroo
from edgespec.selftest.shapes import GROUP_SIZES, SHAPES, TINY_FAMILIES, Shape
from edgespec.text.tokenizer import Tokenizer
from edgespec.tree import MAX_TREE_ROWS

# One for each size of kernel.
_ROWS = (1, 7, 16, 31, MAX_TREE_ROWS, MAX_TREE_ROWS + 6)
_CONTEXT = 3 * KV_BLOCK_TOKENS
_NEW_TOKENS = 48
# What rounding activations to int8 costs a random operator, and the small model.
_ROUNDING_OF_ONE, _ROUNDING_OF_MODEL = 0.01, 0.03


@dataclass(frozen=True)
class Outcome:
    #: What went wrong, or None.
    problem: str | None
    error: float | None = None
    limit: float | None = None


@dataclass(frozen=True)
class Check:
    operator: str
    weights: str
    shape: str
    #: Gets an empty folder.
    run: Callable[[Path], Outcome]


def all_checks(builder: Builder, shape: Shape) -> Iterator[Check]:
    for weights in sorted(WEIGHT_BITS, key=WEIGHT_BITS.__getitem__, reverse=True):
        for operator, sizes, make, context in operator_cases(shape, WEIGHT_BITS[weights]):
            limit = builder.tolerance(weights).at(_ROUNDING_OF_ONE)
            run = functools.partial(_against_reference, builder, make, context, limit)
            yield Check(operator, weights, sizes, run)
    small = SHAPES["tiny"]
    sizes = f"{small.layers} layers of {small.hidden}"
    for weights, bits in WEIGHT_BITS.items():
        make = functools.partial(small.model, bits=bits)
        limit = builder.tolerance(weights).at(_ROUNDING_OF_MODEL)
        run = functools.partial(_against_reference, builder, make, KV_BLOCK_TOKENS - 5, limit)
        yield Check("Whole model", weights, sizes, run)
        yield Check(
            "Input and Tap", weights, sizes, functools.partial(_heads, builder, make, limit)
        )
    yield Check("Speculation", "int8", sizes, functools.partial(_speculation, builder, _sparse))
    for family, tiny in TINY_FAMILIES.items():
        sizes = f"{tiny.layers} layers of {tiny.hidden}"
        make, limit = (
            functools.partial(tiny.model, bits=16),
            builder.tolerance("fp16").at(_ROUNDING_OF_MODEL),
        )
        run = functools.partial(_against_reference, builder, make, KV_BLOCK_TOKENS - 5, limit)
        yield Check(f"Whole {family}", "fp16", sizes, run)
        if tiny.gemma:
            yield Check(
                "Assistant", "fp16", sizes, functools.partial(_assistant, builder, make, limit)
            )
        else:
            run = functools.partial(_speculation, builder, functools.partial(_untied, tiny))
            yield Check(f"Speculation with {family}", "int8", sizes, run)


def _against_reference(
    builder: Builder,
    make: Callable[[Path], RandomModel],
    context_length: int,
    limit: float,
    folder: Path,
) -> Outcome:
    model = make(folder)
    is_block = any(isinstance(op, TreeAttention) and op.bidirectional for op in model.operators)
    with contextlib.closing(model.open(builder, _CONTEXT)) as backend:
        found = (compare_blocks if is_block else compare)(backend, model, _ROWS, context_length)
        exact = backend.exact
        chooses_well = not found.worst <= limit or chooses_as_the_host(backend, 1)
    for rows, error in found.errors.items():
        if not error <= limit:
            return Outcome(f"it differs from the reference at {rows} rows", error, limit)
    if exact and found.uneven:
        problem = f"a row differs between {found.uneven[0]} and {MAX_TREE_ROWS} rows"
        return Outcome(problem, found.worst, limit)
    if not chooses_well:
        return Outcome("it chooses other tokens than its logits give", found.worst, limit)
    return Outcome(None, found.worst, limit)


def _heads(
    builder: Builder, make: Callable[[Path], RandomModel], limit: float, folder: Path
) -> Outcome:
    model = make(folder)
    taps = Taps((0, 1, len(model.graph.layer_starts) - 1), model.hidden, 1.5, model.hidden)
    reader, borrower = like_eagle(folder / "a", model, taps), like_kangaroo(folder / "b", model)
    builder = builder.with_taps(taps)
    with contextlib.closing(model.open(builder, _CONTEXT)) as target:
        errors = {"a target's taps differ": compare_taps(target, model, taps)}
        beside = builder.with_sharing(Sharing(target))
        with contextlib.closing(reader.open(beside, _CONTEXT)) as program:
            errors["a draft head differs"] = compare_program(program, reader)
        beside = builder.with_sharing(Sharing(target, ((target, 1),)))
        with contextlib.closing(borrower.open(beside, _CONTEXT)) as program:
            errors["a borrowed layer differs"] = compare_borrower(program, target, borrower)
    for problem, error in errors.items():
        if not error <= limit:
            return Outcome(f"{problem} from the reference", error, limit)
    return Outcome(None, max(errors.values()), limit)


def _assistant(
    builder: Builder, make: Callable[[Path], RandomModel], limit: float, folder: Path
) -> Outcome:
    model = make(folder)
    assistant = like_assistant(folder / "a", model, heads=2, window=WINDOW)
    with contextlib.closing(model.open(builder, _CONTEXT)) as target:
        beside = builder.with_sharing(Sharing(target, ((target, len(kv_caches(model))),)))
        with contextlib.closing(assistant.open(beside, _CONTEXT)) as program:
            error = compare_reader(program, target, assistant, model)
    return Outcome(None if error <= limit else "it differs from the reference", error, limit)


def _untied(shape: Shape, folder: Path) -> RandomModel:
    """A random table that is tied predicts each token after itself, even when sampling."""
    return shape.model(folder, 8).finish()


def _sparse(folder: Path) -> RandomModel:
    shape = SHAPES["tiny"]
    model = RandomModel(folder, 8, GROUP_SIZES[8], shape.hidden, FEW_TOKENS)
    model.add_shared_direction()
    for layer in SMALL_EXPERTS:
        model.add_attention(shape.heads, shape.kv_heads, shape.head_dim, True).add_experts(layer)
        model.add_mlp(shape.inner)
    return model.finish()


def _speculation(builder: Builder, make: Callable[[Path], RandomModel], folder: Path) -> Outcome:
    model = make(folder)
    prompt = model.random.integers(FEW_TOKENS, size=KV_BLOCK_TOKENS - _NEW_TOKENS // 2).tolist()
    samplings = {
        "greedy": Sampling(),
        "seeded": Sampling(temperature=0.3, top_k=20, top_p=0.9, repetition_penalty=1.1, seed=1),
    }
    with contextlib.closing(model.open(builder, _CONTEXT)) as backend:
        plains = [_decode(backend, NoDrafter(), 1, prompt, each)[0] for each in samplings.values()]
        if plains[0] == plains[1]:
            return Outcome("sampling gives the greedy tokens, so nothing was shown")
        for (name, sampling), plain in zip(samplings.items(), plains, strict=True):
            tokens, steps = _decode(backend, Racer(FEW_TOKENS), 24, prompt, sampling)
            if backend.exact and tokens != plain:
                return Outcome(f"RACER changes the {name} tokens")
            if steps >= _NEW_TOKENS - 1:
                return Outcome(f"no {name} draft was accepted, so nothing was shown")
    return Outcome(None)


def _decode(
    backend: Backend, drafter: Drafter, rows: int, prompt: list[int], sampling: Sampling
) -> tuple[list[int], int]:
    """The tokens, and the steps that they took."""
    vocabulary = {
        "type": "BPE",
        "vocab": {chr(256 + i): i for i in range(FEW_TOKENS)},
        "merges": [],
    }
    tokenizer = Tokenizer(json.dumps({"version": "1.0", "added_tokens": [], "model": vocabulary}))
    answer = Generation(
        prompt, GenerationOptions(sampling, _NEW_TOKENS), tokenizer, (), _CONTEXT, raw=False
    )
    decoder, steps = Decoder(backend, drafter, TreeSizer(rows)), 0
    decoder.start(answer)
    while not answer.chosen:
        decoder.prefill(answer)
    while not answer.finish_reason:
        decoder.step(answer)
        steps += 1
    return answer.history, steps
