"""The list of conversations in the sidebar, and what can be done to one from there."""

from typing import Any

from django.http import HttpResponse, JsonResponse
from django.shortcuts import render
from django.utils import timezone
from django.views.decorators.http import require_GET, require_POST

from webapp.accounts.access import Request, Role, requires
from webapp.accounts.models import User
from webapp.chat import actions, search
from webapp.chat.models import Conversation

PAGE_SIZE = 40


def build_sidebar_context(user: User, start: int = 0) -> dict[str, Any]:
    """Each conversation with its heading, or with none where the one before it has the same."""
    conversations = Conversation.objects.filter(owner=user).order_by("-pinned", "-updated", "-pk")
    rows = conversations.values_list("pk", "title", "pinned", "updated")[max(start - 1, 0) : start + PAGE_SIZE + 1]
    today, zone, last, entries = timezone.localdate(), timezone.get_current_timezone(), "", []
    for pk, title, pinned, updated in rows:
        days = (today - updated.astimezone(zone).date()).days
        age = "Today" if days <= 0 else "Yesterday" if days == 1 else "Last 30 days" if days <= 30 else "Earlier"
        heading = "Pinned" if pinned else age
        entries.append({"pk": str(pk), "title": title, "pinned": pinned, "heading": heading * (heading != last)})
        last = heading
    entries = entries[bool(start) :]
    return {
        "entries": entries[:PAGE_SIZE],
        "start": start,
        "more": start + PAGE_SIZE if len(entries) > PAGE_SIZE else None,
    }


@require_GET
@requires(Role.USER)
def list_conversations(request: Request) -> HttpResponse:
    start_parameter = request.GET.get("start", "")
    start = int(start_parameter[:9]) if start_parameter.isdecimal() else 0
    if query := request.GET.get("q", "").strip():
        results, total = search.search_conversations(request.user, query, start)
        more = start + search.PAGE_SIZE if start + search.PAGE_SIZE < total else None
        return render(request, "chat/_found.html", {"results": results, "total": total, "start": start, "more": more})
    return render(request, "chat/_list.html", build_sidebar_context(request.user, start))


@require_POST
@requires(Role.USER)
def rename(request: Request, pk: int) -> HttpResponse:
    conversation = actions.find_conversation(request.user, pk)
    actions.rename(conversation, request.POST.get("title", ""))
    return JsonResponse({"title": conversation.title})


@require_POST
@requires(Role.USER)
def pin(request: Request, pk: int) -> HttpResponse:
    actions.update_conversation(
        actions.find_conversation(request.user, pk), pinned=request.POST.get("pinned") == "true"
    )
    return HttpResponse(status=204)


@require_POST
@requires(Role.USER)
def delete(request: Request, pk: int) -> HttpResponse:
    actions.delete(request.user, pk)
    return HttpResponse(status=204)
