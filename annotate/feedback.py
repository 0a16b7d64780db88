"""Answers that people gave a thumb in chat: one queue to approve the liked ones, one to rewrite the disliked."""

from typing import Any

from annotate.models import Project, Task
from webapp.datasets.models import SharedExchange

QUEUES = {
    SharedExchange.Kind.LIKED.value: (
        Project.Kind.APPROVE,
        "Liked in chat",
        "Somebody liked this answer and shared it. Approve it only if a model should learn to answer like this: it is "
        "correct, complete and holds nothing private. If it is nearly right, rewrite it.",
    ),
    SharedExchange.Kind.DISLIKED.value: (
        Project.Kind.REWRITE,
        "Disliked in chat",
        "Somebody disliked this answer and shared it. Write the answer that they should have had. If the conversation "
        "holds something private or cannot be answered well, mark it as bad and write nothing.",
    ),
}


def on_share(instance: SharedExchange, created: bool, raw: bool = False, **_: Any) -> None:
    """A restore (`raw`) brings its own tasks."""
    from annotate import ledger  # Every command imports this module, to connect its signals.
    from annotate.content import build_content, compute_digest, make_candidate

    if raw or not created or instance.kind not in QUEUES:
        return
    kind, name, guidelines = QUEUES[instance.kind]
    queue, _new = Project.objects.get_or_create(kind=kind, defaults={"name": name, "guidelines": guidelines})
    record = instance.record
    with ledger.lock_project(queue.pk) as project:
        Task.objects.create(
            project=project,
            state=Task.State.OPEN,
            ticket=ledger.allocate_ticket(project, Task.State.OPEN),
            digest=compute_digest(b"%d" % instance.pk),
            exchange=instance,
            content=build_content(record, [make_candidate(response) for response in record.responses]),
        )
        ledger.add_totals(project, {f"state {Task.State.OPEN}": 1})


def on_withdraw(instance: SharedExchange, **_: Any) -> None:
    """The task goes, with every answer and rewrite made from it."""
    from annotate import ledger

    tasks = Task.objects.filter(exchange=instance)
    for project_id in set(tasks.values_list("project", flat=True)):
        with ledger.lock_project(project_id) as project:
            for task in tasks.filter(project=project):
                ledger.discard_task(project, task)
