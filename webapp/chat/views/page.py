"""The chat page, its model picker and its settings."""

from dataclasses import dataclass
from typing import Any

from django.http import HttpResponse
from django.shortcuts import render
from django.views.decorators.http import require_GET, require_http_methods
from django_htmx.http import HttpResponseClientRedirect, trigger_client_event

from webapp.accounts.access import Request, Role, requires
from webapp.accounts.models import User
from webapp.catalog.models import DEFAULT_DEPLOYMENT, LanguageModel
from webapp.chat import actions, limits, thread
from webapp.chat.forms import SettingsForm
from webapp.chat.generation_requests import is_completion_model
from webapp.chat.models import Conversation
from webapp.chat.views.listing import build_sidebar_context
from webapp.documents.conversion.formats import CONVERTERS
from webapp.documents.limits import MAX_FILE_BYTES
from webapp.http import pages
from webapp.replies.rows import sanitize_text
from webapp.serving import routing


@dataclass
class ModelOption:
    name: str  # of a model or a deployment
    model: LanguageModel
    published: bool

    @property
    def only_continues(self) -> bool:
        return is_completion_model(self.model)


@require_GET
@requires(Role.USER)
def show_new_chat(request: Request) -> HttpResponse:
    return _render_page(request, None, request.GET.get("model", ""))


@require_GET
@requires(Role.USER)
def show_conversation(request: Request, pk: int) -> HttpResponse:
    conversation = actions.find_conversation(request.user, pk)
    return _render_page(request, conversation, conversation.model_name)


def _render_page(request: Request, conversation: Conversation | None, model: str) -> HttpResponse:
    context = {
        "conversation": conversation,
        "thread": conversation and thread.ActiveBranch(conversation).render(),
        "most_characters": limits.MAX_MESSAGE_CHARACTERS,
        "attachments": {
            "suffixes": ",".join(CONVERTERS),
            "max_bytes": MAX_FILE_BYTES,
            "max_count": limits.MAX_ATTACHMENTS_PER_MESSAGE,
        },
    }
    return render(
        request,
        "chat/page.html",
        context | _build_picker_context(request.user, model) | build_sidebar_context(request.user),
    )


@require_GET
@requires(Role.USER)
def show_picker(request: Request) -> HttpResponse:
    return render(request, "chat/_picker.html", _build_picker_context(request.user, request.GET.get("model", "")))


def _build_picker_context(user: User, requested_name: str) -> dict[str, Any]:
    models = list(LanguageModel.objects.visible_to(user).filter_generative().select_related("job"))
    choices = [
        ModelOption(deployment.name, deployment.live.model, deployment.published)
        for deployment in routing.list_deployments(user)
        if deployment.live and deployment.live.model
    ]
    choices += [ModelOption(model.name, model, model.published) for model in models]
    is_available = any(choice.name == requested_name and choice.model.is_ready for choice in choices)
    chosen = requested_name if is_available else routing.get_default_name(user)
    return {
        # The default deployment is offered only where it differs from the default model.
        "choices": [
            choice
            for choice in choices
            if choice.name in (chosen, choice.model.name) or choice.name != DEFAULT_DEPLOYMENT
        ],
        "chosen": chosen,
        "unavailable": "" if is_available else requested_name[:100],
        "preparing": any(not model.is_ready and model.job and model.job.active for model in models),
    }


@require_http_methods(["GET", "POST"])
@requires(Role.USER)
def edit_settings(request: Request, pk: int | None = None) -> HttpResponse:
    """Settings for a chat that has not begun make it begin."""
    conversation = None if pk is None else actions.find_conversation(request.user, pk)
    initial = conversation.settings | {"system_prompt": conversation.system_prompt} if conversation else {}
    posted = request.POST if request.method == "POST" else None
    model = sanitize_text((posted or request.GET).get("model", ""))[:100]
    form = SettingsForm(request.user, posted, model=model, initial=initial)
    if not form.is_valid():
        return render(request, "chat/_settings.html", {"form": form})
    values = form.get_values()
    fields = {"system_prompt": values.pop("system_prompt", ""), "settings": values}
    if conversation is None:
        conversation = Conversation.objects.create(owner=request.user, model_name=model, **fields)
        return HttpResponseClientRedirect(conversation.get_absolute_url())
    actions.update_conversation(conversation, **fields)
    return trigger_client_event(HttpResponse(status=204), "settings-saved")


def describe_chat_count() -> str:
    count = Conversation.objects.all()[:1000].count()
    return "1,000 chats or more" if count == 1000 else pages.format_count(count, "chat")
