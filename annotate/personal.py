"""An annotator's own data."""

from collections.abc import Iterator
from typing import Any

from annotate import work
from annotate.models import Assignment, Project
from webapp.accounts.models import User


def export(user: User) -> Iterator[dict[str, Any]]:
    """Their answers and drafts. The tasks themselves are the project's, or another person's chat."""
    assignments = Assignment.objects.filter(annotator=user).exclude(answer__isnull=True, draft="").order_by("pk")
    fields = "project__name", "task", "status", "order", "answer", "earlier", "draft", "finished", "seconds"
    return assignments.values(*fields).iterator()


def erase(user: User) -> None:
    """Answers stay, and point to an account that no longer has a name."""
    assignments = Assignment.objects.filter(annotator=user)
    for project_id in set(assignments.filter(status=Assignment.Status.LEASED).values_list("project", flat=True)):
        work.release_user_leases(project_id, user)
    assignments.exclude(draft="").update(draft="")
    Project.members.through.objects.filter(user=user).delete()
