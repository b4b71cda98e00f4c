import os
from pathlib import Path
from typing import Annotated

import typer

from edgespec.cli import flags
from edgespec.errors import OptionError, import_extra


def serve(
    bundle: Annotated[
        str | None, typer.Argument(metavar="BUNDLE", help="Default: the configuration's.")
    ] = None,
    config: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="TOML. EDGESPEC_* variables and flags override it."),
    ] = None,
    host: Annotated[str | None, typer.Option(metavar="H", help="Default: 127.0.0.1.")] = None,
    port: Annotated[int | None, typer.Option(metavar="P", help="Default: 8000.")] = None,
    socket: Annotated[
        str | None, typer.Option(metavar="PATH", help="Listen on a Unix socket instead.")
    ] = None,
    api_key: Annotated[
        str | None,
        typer.Option(metavar="KEY", help="Other users can read flags: prefer EDGESPEC_API_KEY."),
    ] = None,
    allow_no_key: Annotated[
        bool, typer.Option("--allow-no-key", help="Serve other machines without a key.")
    ] = False,
    allow_origin: Annotated[
        list[str] | None, typer.Option(metavar="ORIGIN", help="Let its pages in. Repeatable.")
    ] = None,
    max_queue: Annotated[
        int | None, typer.Option(metavar="N", help="Requests that may wait. Default: 32.")
    ] = None,
    timeout_s: Annotated[
        float | None, typer.Option(metavar="S", help="A request's deadline. Default: 570.")
    ] = None,
    drain_s: Annotated[
        float | None, typer.Option(metavar="S", help="Time to finish after SIGTERM. Default: 30.")
    ] = None,
    prefix_cache_mb: Annotated[
        str | None, typer.Option(metavar="N|auto", help="Memory for earlier prompts.")
    ] = None,
    prefill_chunk: Annotated[
        int | None, typer.Option(metavar="N", help="Prompt tokens between two interruptions.")
    ] = None,
    truncation: Annotated[
        str | None,
        typer.Option(metavar="auto|disabled", help="Drop a long chat's oldest turns, or refuse."),
    ] = None,
    image_host: Annotated[
        list[str] | None,
        typer.Option(metavar="HOST[:PORT]", help="Fetch images from this host. Repeatable."),
    ] = None,
    image_detail: flags.ImageDetailFlag = None,
    warm_prompts: flags.WarmPromptsFlag = None,
    keep_learning: Annotated[
        bool,
        typer.Option("--keep-learning", help="Save what the drafter learns, with visitors' words."),
    ] = False,
    max_celsius: flags.MaxCelsiusFlag = None,
    no_record: Annotated[bool, typer.Option("--no-record", help="Write no run records.")] = False,
    backend: flags.OptionalBackendFlag = None,
    threads: flags.ThreadsFlag = None,
    context: flags.ContextFlag = None,
    drafter: flags.DrafterFlag = None,
    tree_size: flags.OptionalTreeSizeFlag = None,
    drafter_state: flags.DrafterStateFlag = None,
    datastore: flags.DatastoreFlag = None,
    draft_model: flags.DraftModelFlag = None,
    draft_head: flags.DraftHeadFlag = None,
    embedding_bundle: Annotated[
        str | None, typer.Option(metavar="BUNDLE", help="A second model, for /v1/embeddings.")
    ] = None,
    cactus_delta: flags.CactusFlag = None,
    dense_experts: flags.DenseExpertsFlag = False,
) -> None:
    """Answer over HTTP, as OpenAI's API does."""
    from edgespec.server.settings import parse_text, read_settings

    given = {
        "bundle": bundle,
        "host": host,
        "port": port,
        "socket": socket,
        "api_key": api_key,
        "allow_no_key": allow_no_key or None,
        "allow_origins": allow_origin or None,
        "image_hosts": image_host or None,
        "image_detail": image_detail,
        "max_queue": max_queue,
        "timeout_s": timeout_s,
        "drain_s": drain_s,
        "prefix_cache_mb": prefix_cache_mb and parse_text("prefix_cache_mb", prefix_cache_mb),
        "prefill_chunk": prefill_chunk,
        "truncation": truncation,
        "warm_prompts": warm_prompts and str(warm_prompts),
        "keep_learning": keep_learning or None,
        "max_celsius": max_celsius,
        "record": False if no_record else None,
        "backend": backend,
        "threads": threads,
        "context": context,
        "drafter": drafter,
        "tree_size": tree_size and parse_text("tree_size", tree_size),
        "drafter_state": drafter_state and str(drafter_state),
        "datastore": datastore and str(datastore),
        "draft_model": draft_model,
        "draft_head": draft_head and str(draft_head),
        "embedding_bundle": embedding_bundle,
        "cactus_delta": cactus_delta,
        "dense_experts": dense_experts or None,
    }
    settings = read_settings(config, os.environ, given)
    if settings.bundle is None:
        raise OptionError("No bundle is given; pass BUNDLE, or set bundle in the configuration.")
    import_extra("llguidance", "serve", "The server")
    import_extra("edgespec.server.running", "serve", "The server").serve(settings)
