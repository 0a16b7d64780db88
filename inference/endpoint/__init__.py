"""Models on other OpenAI-compatible servers, such as vLLM, Ollama and llama.cpp."""

from contextlib import aclosing
from typing import Any
from urllib.parse import urlsplit

from inference.endpoint.quirks import get_quirks, is_prompt_truncated
from inference.endpoint.retries import RetryState
from inference.endpoint.text import split_buffered_reasoning, split_streamed_reasoning, truncate_at_stop_string
from inference.errors import Busy, ContextFull, NotFound, Refused, Unavailable
from inference.protocol import Finish, Generate, ModelInfo, ModelSpec, Sampling
from inference.streams import Events, collect, merge
from inference.transport import Server
from inference.wire import requests

READ_TIMEOUT_SECONDS = 300.0  # Ollama is silent while it loads a model


def get_server(model: ModelSpec) -> Server:
    url = model.source.location.rstrip("/").removesuffix(requests.CHAT_PATH)
    if not urlsplit(url).path:
        url += "/v1"
    return Server(url, model.api_key, f"The server of {model.name}", READ_TIMEOUT_SECONDS, is_external=True)


def stream(request: Generate) -> Events:
    """Each sample is a request of its own, since some servers ignore `n`."""
    seed = request.sampling.seed
    samplings = [
        request.sampling.model_copy(update={"seed": None if seed is None else seed + i}) for i in range(request.n)
    ]
    return merge([_sample(request.model_copy(update={"n": 1, "sampling": sampling})) for sampling in samplings])


async def _sample(request: Generate) -> Events:
    """Send the request until the server accepts it. Once an event has come, nothing is sent again."""
    server = get_server(request.model)
    path, body = requests.write(request)
    quirks = get_quirks(server.url, body["model"])
    retries = RetryState(request, body)
    while True:
        sent = await quirks.build_body(server, request, body, retries.suspected)
        has_started = False
        try:
            if retries.omits_max_tokens:  # The server then writes until its context is full.
                sent = {name: value for name, value in sent.items() if not name.startswith("max_")}
                if path == requests.TEXT_PATH:  # There, the default is 16 tokens.
                    sent["max_tokens"] = await _count_remaining_tokens(server, request, sent)
            await quirks.check_fits(server, path, sent, request)
            async with aclosing(_transform_events(server.stream_events(path, sent), request, sent)) as events:
                async for event in events:
                    if not has_started:
                        has_started = True
                        quirks.remember_refused(server, retries.suspected)
                    if isinstance(event, Finish):
                        event.dropped_messages = retries.dropped_messages
                        if not request.truncate and is_prompt_truncated(sent, event.prompt_tokens):
                            read = f"only {event.prompt_tokens:,} tokens of the prompt"
                            raise ContextFull(f"{server.title} read {read}. Give it a longer context.")
                    yield event
            return
        except Refused as error:
            if has_started or not await retries.prepare_retry(error, sent):
                raise


async def _count_remaining_tokens(server: Server, request: Generate, sent: dict[str, Any]) -> int | None:
    """The tokens of the context after a text prompt, if the server lists its context. One token is written to count."""
    if not (context := (await _fetch_model_entry(request.model)).get("max_model_len")):
        return None
    [probe] = await collect(server.stream_events(requests.TEXT_PATH, sent | {"max_tokens": 1}))
    return max(1, min(request.sampling.max_tokens, context - probe.finish.prompt_tokens))


def _transform_events(events: Events, request: Generate, sent: dict[str, Any]) -> Events:
    if request.logprobs is None and not (isinstance(request.prompt, str) or request.continue_last):
        events = (split_streamed_reasoning if request.priority == "chat" else split_buffered_reasoning)(events)
    if request.sampling.stop and "stop" not in sent:
        events = truncate_at_stop_string(events, request.sampling.stop)
    return events


async def describe(model: ModelSpec) -> ModelInfo:
    """Find what the server calls the model, and have it write one token."""
    entry = await _fetch_model_entry(model)
    name = str(entry["id"])
    probe = Generate(
        model=model.model_copy(update={"remote_name": name}),
        prompt=[{"role": "user", "content": "Say hello."}],
        sampling=Sampling(max_tokens=4),
    )
    try:
        [completion] = await collect(stream(probe.model_copy(update={"logprobs": 1})))
    except Busy:
        raise
    except Refused:
        [completion] = await collect(stream(probe))
    meta = entry.get("meta") or {}
    return ModelInfo(
        remote_name=name,
        context_length=entry.get("max_model_len") or meta.get("n_ctx") or 0,
        parameters=meta.get("n_params") or 0,
        chat_template=True,
        logprobs=bool(completion.tokens),
        device="endpoint",
        serving_path="another server",
        reasoning=bool(completion.reasoning),
        tools=True,
    )


async def _fetch_model_entry(model: ModelSpec) -> dict[str, Any]:
    server = get_server(model)
    try:
        entries = {str(entry["id"]): entry for entry in (await server.request_json("/models"))["data"] or ()}
    except (TypeError, LookupError):
        raise Unavailable(f"{server.title} does not list its models in OpenAI's format.") from None
    except Refused:
        if not model.remote_name:
            raise
        entries = {}  # not every server lists its models; the probe says what is wrong, if anything is
    if model.remote_name:
        return entries.get(model.remote_name) or {"id": model.remote_name}
    if len(entries) == 1:
        return next(iter(entries.values()))
    for name in (model.name, f"{model.name}:latest"):
        if name in entries:
            return entries[name]
    available_names = ", ".join(sorted(entries)[:20]) or "none"
    raise NotFound(f"Give the name by which the server knows {model.name}. It offers: {available_names}.")
