"""Having models write the responses of tasks."""

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import islice
from typing import TYPE_CHECKING, Any

import orjson
from django.db.models import QuerySet

from annotate import ledger
from annotate.content import ESCAPED_NUL, MAX_RESPONSES, Candidate, make_candidate, merge_candidates
from annotate.models import Source, Task, in_batches
from inference.errors import ContextFull, Refused
from inference.passages import get_passages, with_passages
from training.records import Response
from webapp.jobs.run import Run
from webapp.runtime import engine
from webapp.serving import routing
from webapp.serving.targets import Target

if TYPE_CHECKING:
    from inference.protocol import Completion, Generate

State = Task.State

REASONING_TOKENS = 4096  # on top of the longest response, for a model that thinks first
IDENTICAL_RESPONSES = "The responses were all the same, or empty."
ONLY_REASONING = "The reasoning used up the tokens. Allow longer responses, or switch thinking off."


def plan_samplers(
    models: Sequence[str], count: int, temperatures: Sequence[float], greedy: bool
) -> list[dict[str, Any]]:
    """Spread `count` responses evenly over the models, and each model's over the temperatures."""
    if not models:
        return []
    if not len(models) <= count <= MAX_RESPONSES:
        raise Refused(f"Ask for at least one response per model, and at most {MAX_RESPONSES} in all.")
    if not temperatures or not all(0 < temperature <= 5 for temperature in temperatures):
        raise Refused("A temperature is above 0 and at most 5. For temperature 0, ask for a greedy response.")
    settings = [0.0] * greedy + [*temperatures] * count
    counts = Counter((models[slot % len(models)], settings[slot // len(models)]) for slot in range(count))
    return [{"model": model, "temperature": temperature, "count": n} for (model, temperature), n in counts.items()]


def get_waiting_tasks(source: Source) -> QuerySet[Task]:
    return Task.objects.filter(project=source.project_id, state=State.SAMPLING, source=source)


def sample_responses(source: Source, run: Run) -> None:
    """Open each waiting task of `source` as soon as it has its responses. Goes on where an earlier run stopped."""
    from inference.transport import Filtered  # Only a job needs the client, which is slow to import.

    if not (total := get_waiting_tasks(source).count()):
        return
    run.report_progress(0, total, f"Sampling: 0 of {total:,} prompts")
    in_flight: deque[Task] = deque()
    with closing(
        engine.get_client().complete_many(_iter_requests(source, run, in_flight), return_refusals=True)
    ) as replies:
        for done, first in enumerate(replies, 1):
            outcomes = [first, *islice(replies, len(source.samplers) - 1)]
            refusals = [outcome for outcome in outcomes if isinstance(outcome, Refused)]
            if fatal := next((entry for entry in refusals if not isinstance(entry, (ContextFull, Filtered))), None):
                raise fatal
            written = [
                _build_candidate(completion, sampler)
                for sampler, outcome in zip(source.samplers, outcomes, strict=True)
                if not isinstance(outcome, Refused)
                for completion in outcome
            ]
            _save(in_flight.popleft(), written, str(refusals[0]) if refusals else "")
            run.report_progress(done, total, f"Sampling: {done:,} of {total:,} prompts")


def _iter_requests(source: Source, run: Run, in_flight: deque[Task]) -> Iterator["Generate"]:
    """One for each sampler of each waiting task, which is added to `in_flight`."""
    from inference.protocol import Generate, Sampling

    thinking = source.project.thinking
    for batch in in_batches(get_waiting_tasks(source), 100):
        # Resolved for each batch, since the signed addresses in a spec do not last.
        targets = [routing.resolve_for_job(run, sampler["model"]) for sampler in source.samplers]
        thinks = [target.model.info.get("reasoning", False) if thinking is None else thinking for target in targets]
        for task in batch:
            _add_passages(task, targets, source.max_tokens, f"job:{run.job.pk}")
            in_flight.append(task)
            for number, sampler in enumerate(source.samplers):
                yield Generate(
                    model=targets[number].spec,
                    prompt=task.content["context"],
                    tools=task.content.get("tools", []),
                    thinking=thinking,
                    sampling=Sampling(
                        temperature=sampler["temperature"],
                        max_tokens=source.max_tokens + REASONING_TOKENS * thinks[number],
                        seed=(task.digest + number) % 2**31,  # so that a resumed job writes what an unbroken one would
                    ),
                    n=sampler["count"],
                    priority="background",
                    owner=f"job:{run.job.pk}",
                )


def _add_passages(task: Task, targets: Sequence[Target], max_tokens: int, owner: str) -> None:
    """Retrieve as the first deployment with a collection does. All responses to a task get the same passages."""
    from inference.protocol import Generate, Sampling

    context = task.content["context"]
    target = next((target for target in targets if target.needs_retrieval), None)
    if target is None or (task.content["responses"] and get_passages(context)):
        return
    request = Generate(
        model=target.spec,
        prompt=context,
        tools=task.content.get("tools", []),
        sampling=Sampling(max_tokens=max_tokens),
        owner=owner,
    )
    _, passages = target.prepare(request)
    task.content["context"] = with_passages(context, passages)


def _build_candidate(completion: "Completion", sampler: dict[str, Any]) -> Candidate:
    finish = completion.finish
    response = Response(
        completion.text,
        complete=finish.complete,
        model=sampler["model"],
        reasoning=completion.reasoning,
        tool_calls=finish.tool_calls,
    )
    written = orjson.dumps({**make_candidate(response), "temperatures": [sampler["temperature"]]})
    return orjson.loads(ESCAPED_NUL.sub(rb"\1\\ufffd", written))  # PostgreSQL's JSON holds no NUL.


def _save(stale: Task, written: list[Candidate], refusal: str) -> None:
    with ledger.lock_project(stale.project_id) as project:
        if task := Task.objects.filter(pk=stale.pk, state=State.SAMPLING).first():
            with ledger.update_task(project, task, "content", "note"):
                task.note = refusal
                if not refusal:
                    task.content["context"] = stale.content["context"]  # with its passages
                    task.content["responses"] = merge_candidates([*task.content["responses"], *written])
                if not refusal and task.size < 2:
                    only_reasoning = any(
                        "reasoning" in entry and not (entry["complete"] or entry["text"]) for entry in written
                    )
                    task.note = ONLY_REASONING if only_reasoning else IDENTICAL_RESPONSES
                ledger.move_task(project, task, State.DROPPED if task.note else State.OPEN)
