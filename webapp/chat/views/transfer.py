from django.http import HttpResponse, StreamingHttpResponse
from django.shortcuts import redirect, render
from django.utils.text import slugify
from django.views.decorators.http import require_GET, require_http_methods

from webapp.accounts.access import Request, Role, requires
from webapp.chat import actions
from webapp.chat.forms import ImportForm
from webapp.chat.models import Conversation
from webapp.chat.transfer import exporting, uploads
from webapp.chat.views.listing import build_sidebar_context
from webapp.http.downloads import download
from webapp.http.forms import report_errors_on
from webapp.jobs.actions import describe_wait_reason


@require_http_methods(["GET", "POST"])
@requires(Role.USER)
def show_transfer_page(request: Request) -> HttpResponse:
    form = ImportForm(request.POST, request.FILES) if request.method == "POST" else ImportForm()
    if form.is_valid():
        with report_errors_on(form):
            uploads.submit(request.user, form.cleaned_data["file"])
            return redirect("chat:transfer")
    job = uploads.list_import_jobs(request.user).first()
    context = {"form": form, "job": job, "waiting": job and describe_wait_reason(job)}
    if request.htmx:
        response = render(request, "chat/_import.html", context)
        response["HX-Trigger"] = "" if job and job.active else "chats-changed"
        return response
    return render(request, "chat/transfer.html", context | build_sidebar_context(request.user))


@require_GET
@requires(Role.USER)
def export_all(request: Request) -> StreamingHttpResponse:
    return download(
        exporting.as_json(Conversation.objects.filter(owner=request.user)), "chats.json", "application/json"
    )


@require_GET
@requires(Role.USER)
def export(request: Request, pk: int, suffix: str) -> StreamingHttpResponse:
    conversation = actions.find_conversation(request.user, pk)
    name = f"{slugify(conversation.title, allow_unicode=True) or 'chat'}.{suffix}"
    if suffix == "md":
        return download(exporting.as_markdown(conversation), name, "text/markdown; charset=utf-8")
    return download(exporting.as_json(Conversation.objects.filter(pk=pk)), name, "application/json")
