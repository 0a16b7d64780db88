"""Answers that a model writes for the prompts of records."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace

from inference.errors import ContextFull, Refused
from inference.protocol import Completion, Generate, Sampling
from inference.transport import Filtered
from training.records import Record, Response, compute_split_point, keep_identity
from webapp.runtime import engine
from webapp.serving.targets import Target


def generate_answers(
    records: Sequence[Record], target: Target, sampling: Sampling, count: int, owner: str
) -> Iterator[Record]:
    """Yield each record with the prompt that `target` read and its distinct answers: none if it refused the prompt."""
    requests = [_build_request(record, target, sampling, count, owner) for record in records]
    with closing(engine.get_client().complete_many(requests, return_refusals=True)) as results:
        for record, request, result in zip(records, requests, results, strict=True):
            if isinstance(result, Refused) and not isinstance(result, ContextFull | Filtered):
                raise result
            responses = [] if isinstance(result, Refused) else _list_distinct_responses(result, target.reference)
            context = record.context if isinstance(request.prompt, str) else request.prompt
            yield keep_identity(replace(record, context=context, responses=responses, preferred=None), record)


def _build_request(record: Record, target: Target, sampling: Sampling, count: int, owner: str) -> Generate:
    request = Generate(
        model=target.spec,
        prompt=record.context,
        tools=record.tools,
        sampling=sampling.model_copy(update={"seed": int(compute_split_point(record) * 2**31)}),
        n=count,
        priority="background",
        owner=owner,
    )
    return target.prepare(request)[0]


def _list_distinct_responses(completions: list[Completion], model_name: str) -> list[Response]:
    responses = [
        Response(
            completion.text,
            complete=completion.finish.complete,
            model=model_name,
            reasoning=completion.reasoning,
            tool_calls=completion.message.get("tool_calls", []),
        )
        for completion in completions
    ]
    written = [response for response in responses if response.text.strip() or response.tool_calls]
    return list({repr(response.answer): response for response in written}.values())
