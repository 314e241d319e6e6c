"""`longctx serve`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from longctx.commands.group import group
from longctx.commands.options import (
    ChatTemplate,
    Device,
    Fast,
    Model,
    ModelAndOverrides,
    ParseSpecial,
    TopK,
    TopP,
    split_model,
)
from longctx.config.serving import CACHE_DISK, CACHE_MEMORY, MAX_BATCH_SIZE, PREFILL_CHUNK_SIZE
from longctx.display.units import parse_bytes

if TYPE_CHECKING:
    from longctx.serving.service import ServiceConfig

app = group()

CacheDir = Annotated[Path | None, Option(metavar="DIR", help="Keep what has been read here, to outlast a restart.")]
CacheMemory = Annotated[str, Option(metavar="SIZE", help="The most that the prefix cache holds in memory.")]
CacheDisk = Annotated[str, Option(metavar="SIZE", help="The most that it holds in --cache-dir.")]
MaxContext = Annotated[
    int | None, Option(min=1, help="The most tokens of a prompt and its reply. Default: the model's trained length.")
]


@app.command()
def serve(
    overrides: ModelAndOverrides = None,
    checkpoint: Model = None,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="The port. 0 takes a free one.")] = 8000,
    api_key: Annotated[
        list[str] | None,
        Option(
            metavar="KEY",
            help="Require a key for everything but /health. Repeat it for several, each with a cache of its own. "
            "Default: the lines of LONGCTX_API_KEY.",
        ),
    ] = None,
    no_api_key: Annotated[bool, Option("--no-api-key", help="Serve other machines without a key.")] = False,
    allow_origin: Annotated[
        list[str] | None, Option(metavar="ORIGIN", help="Let the web pages of this origin use the server. Repeatable.")
    ] = None,
    allow_host: Annotated[
        list[str] | None, Option(metavar="NAME", help="Without a key, also answer to this host name. Repeatable.")
    ] = None,
    served_name: Annotated[str | None, Option(help="The model's name in requests. Default: MODEL.")] = None,
    cache_dir: CacheDir = None,
    cache_memory: CacheMemory = CACHE_MEMORY,
    cache_disk: CacheDisk = CACHE_DISK,
    max_context: MaxContext = None,
    max_batch_size: Annotated[int, Option(min=1, help="The most prompts that are worked on at once.")] = MAX_BATCH_SIZE,
    max_requests: Annotated[int, Option(min=1, help="The most requests, running or waiting.")] = 64,
    max_body: Annotated[str, Option(metavar="SIZE", help="The largest body of a request.")] = "32MiB",
    prefill_chunk_size: Annotated[
        int, Option(min=1, help="Read prompts in pieces of this many tokens.")
    ] = PREFILL_CHUNK_SIZE,
    temperature: Annotated[
        float | None,
        Option(
            help="For a request with no temperature, top-k or top-p, as are the next two. Default: the model's, or 0.7."
        ),
    ] = None,
    top_k: TopK = None,
    top_p: TopP = None,
    chat_template: ChatTemplate = "hf",
    parse_special: ParseSpecial = False,
    device: Device = "auto",
    fast: Fast = False,
) -> None:
    """Answer requests in OpenAI's and Anthropic's protocols. What has been read once is not read again.

    Example: longctx serve HuggingFaceTB/SmolLM2-135M-Instruct --cache-dir prefixes
    """
    checkpoint, overrides = split_model(overrides or [], checkpoint)
    from longctx.runtime.sampling import Sampling
    from longctx.serving.access import Access
    from longctx.serving.server import ServerConfig, serve

    settings = service_config(
        cache_memory,
        cache_disk,
        cache_dir=cache_dir,
        max_context=max_context,
        max_batch_size=max_batch_size,
        prefill_chunk_size=prefill_chunk_size,
        sampling=Sampling.parse({"temperature": temperature, "top_k": top_k, "top_p": top_p}),
        chat_template=chat_template,
        parse_special=parse_special,
        device=device,
        fast=fast,
    )
    # Typer would split the variable at spaces, and make several weak keys of one phrase.
    keys = api_key or [line for line in os.environ.get("LONGCTX_API_KEY", "").splitlines() if line]
    allowed = {"origins": allow_origin or (), "hosts": allow_host or ()}
    access = Access.parse({"api_keys": keys, "no_api_key": no_api_key} | allowed)
    address = {"host": host, "port": port, "access": access, "served_name": served_name}
    config = ServerConfig.parse(address | {"max_requests": max_requests, "max_body": parse_bytes(max_body)})
    serve(checkpoint, overrides, settings, config)


def service_config(memory: str, disk: str, **settings: Any) -> "ServiceConfig":
    from longctx.serving.service import ServiceConfig

    return ServiceConfig.parse(settings | {"cache_memory": parse_bytes(memory), "cache_disk": parse_bytes(disk)})
