"""From a bundle, a checkpoint or a Hub id to a backend and its tokenizer."""

import contextlib
import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from edgespec.backends.base import Backend
from edgespec.backends.builder import Builder
from edgespec.backends.cache import open_backend
from edgespec.backends.encoders.opening import open_encoder
from edgespec.backends.select import choose_builder
from edgespec.bundle.head_bundle import HeadBundle, target_record
from edgespec.bundle.manifest import MANIFEST_FILE, PRIOR_FILE, TOKENIZER_FILE, Manifest
from edgespec.bundle.outline import Outline
from edgespec.bundle.reader import Bundle
from edgespec.bundle.target import require_scales, taps_of
from edgespec.device.host import default_threads, release_free_memory
from edgespec.drafters.prior import Prior
from edgespec.errors import OptionError, first_line
from edgespec.export_cache import (
    Kind,
    export_of_path,
    export_of_repository,
    is_exportable,
    is_repository,
)
from edgespec.heads.base import DraftHead
from edgespec.heads.opening import open_head
from edgespec.images.encoding import TileEncoder
from edgespec.load_options import LoadOptions, Location, check_context, check_threads
from edgespec.storage.paths import cache_home, user_path
from edgespec.text.prompt import PromptEncoder
from edgespec.text.tokenizer import Tokenizer

DEFAULT_CONTEXT = 4096


@dataclass(frozen=True)
class LoadedModel:
    """A model that is open, with no drafter yet."""

    manifest: Manifest
    tokenizer: Tokenizer
    encoder: PromptEncoder
    has_template: bool
    builder: Builder
    backend: Backend
    read_prior: Callable[[], Prior | None] = lambda: None
    #: Opens the draft head that it has taps for. The stack gets what must be closed before it.
    open_head: Callable[[contextlib.ExitStack], DraftHead] | None = None
    #: The same for its vision encoder, which commands that read only text leave closed.
    open_images: Callable[[contextlib.ExitStack], TileEncoder] | None = None


def open_model(
    bundle: Location,
    options: LoadOptions,
    taps: tuple[int, ...] = (),
    head: HeadBundle | None = None,
) -> LoadedModel:
    """Its steps can leave `taps` in the hidden states, or what a draft head reads.

    That is `head`, or else the options' own.
    """
    if options.draft_head and not head:
        head = HeadBundle(user_path(options.draft_head), cache=options.cache)
        options.check_head_method(head.manifest.design.method)
    builder = choose_builder(options.backend, resolve_threads(options.threads))
    builder.dense_experts = options.dense_experts
    opened = open_bundle(bundle, options.cache)
    manifest, template = opened.manifest, opened.read_chat_template()
    context = resolve_context(check_context(options.context), manifest)
    tokenizer = open_tokenizer(opened)
    for_tools = opened.read_tool_template()
    encoder = PromptEncoder(tokenizer, template, manifest.special_tokens, context, for_tools)
    if head:
        head.check_is_for(target_record(manifest, tokenizer.fingerprint))
        require_scales(opened)
        design = head.manifest.design
        builder = builder.with_taps(taps_of(manifest, design.taps, design.spare_width))
    elif taps:
        builder = builder.with_taps(taps_of(manifest, taps))
    release_free_memory()
    engine = open_backend(builder, opened, context=context, rebuild=options.rebuild)
    read_prior = functools.partial(open_prior, opened)
    its_head = (
        functools.partial(open_head, head, opened, builder, engine, rebuild=options.rebuild)
        if head
        else None
    )
    images = functools.partial(_open_images, opened, builder, engine, rebuild=options.rebuild)
    return LoadedModel(
        manifest,
        tokenizer,
        encoder,
        template is not None,
        builder,
        engine,
        read_prior,
        its_head,
        images if manifest.vision else None,
    )


def _open_images(
    bundle: Bundle, builder: Builder, target: Backend, closing: contextlib.ExitStack, rebuild: bool
) -> TileEncoder:
    vision, encoder = bundle.manifest.vision, open_encoder(builder, bundle, rebuild=rebuild)
    closing.callback(encoder.close)
    assert vision
    try:
        return TileEncoder(encoder, vision, target.context, target.read_states(0, 0).shape[1])
    except ValueError as error:
        raise bundle.damaged(MANIFEST_FILE, first_line(error)) from error


def resolve_threads(threads: int | None) -> int:
    return check_threads(threads) or default_threads()


def resolve_context(context: int | None, model: Manifest | Outline) -> int:
    limit = model.sizes.max_context
    if context is not None and context > limit:
        raise OptionError(
            f"A context of {context} tokens is more than this model's {limit}; lower --context."
        )
    return min(DEFAULT_CONTEXT, limit) if context is None else context


def open_bundle(given: Location, cache: Path | None = None) -> Bundle:
    return open_folder(Bundle, given, cache)


def open_folder(kind: type[Kind], given: Location, cache: Path | None) -> Kind:
    name, path, cache = os.fspath(given), user_path(given), cache or cache_home()
    if isinstance(given, str) and is_repository(name):
        return export_of_repository(name, cache, kind)
    if is_exportable(path):
        return export_of_path(path, cache, kind)
    return kind(path, cache=cache)


def open_prior(bundle: Bundle) -> Prior | None:
    try:
        is_there = PRIOR_FILE in bundle.manifest.files
        return Prior.read(bundle.path / PRIOR_FILE) if is_there else None
    except (OSError, ValueError) as error:
        raise bundle.damaged(PRIOR_FILE, first_line(error)) from error


def open_tokenizer(bundle: Bundle) -> Tokenizer:
    definition, template = bundle.read_tokenizer(), bundle.read_chat_template() or ""
    template += bundle.read_tool_template() or ""
    vision = bundle.manifest.vision
    control_ids = [
        *bundle.manifest.end_ids,
        *((vision.placeholder, vision.token) if vision else ()),
    ]
    try:
        return Tokenizer(definition, control_ids, template)
    except Exception as error:  # the library raises no narrower type
        raise bundle.damaged(TOKENIZER_FILE, first_line(error)) from error
