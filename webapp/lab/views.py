import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from asgiref.sync import sync_to_async
from channels.db import database_sync_to_async
from django.http import Http404, HttpResponse, HttpResponseBase, JsonResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.urls import reverse

from inference.errors import Refused
from webapp.accounts import throttle
from webapp.accounts.access import Request, Role, requires
from webapp.catalog import actions as catalog
from webapp.catalog.models import Kind, LanguageModel
from webapp.http.downloads import download
from webapp.http.forms import report_errors_on
from webapp.jobs.models import Job
from webapp.lab import actions
from webapp.lab.forms import CorpusForm, MeasureForm, NgramForm, StudyForm
from webapp.lab.options import PerplexityJob
from webapp.lab.tools import ENCODER_TOOLS, TOOLS, LabTool

Form = TypeVar("Form", bound=CorpusForm)
MAX_QUERIES_PER_MINUTE = 400


@requires(Role.USER)
def show_home(request: Request) -> HttpResponse:
    return redirect(reverse("lab:tool", args=[next(iter(TOOLS))], query=request.GET))


@requires(Role.USER)
async def show_tool(request: Request, slug: str) -> HttpResponse:
    """Asynchronous, so that a question that the next key press replaces is cancelled in the engine too."""
    if slug not in TOOLS:
        raise Http404
    if request.method != "POST":
        return await sync_to_async(_render_tool_page)(request, TOOLS[slug]())
    form = TOOLS[slug](request.POST)
    context: dict[str, Any] = {"tool": form}
    try:
        if form.is_valid():
            await database_sync_to_async(_admit)(request, form)  # Frees the connection before the engine is awaited.
            context |= await form.compute_result(**form.cleaned_data) | {"answer": f"lab/_{slug}.html"}
    except Refused as error:
        context["problem"] = str(error)
    return await sync_to_async(render)(request, "lab/_answer.html", context)


def _admit(request: Request, form: LabTool) -> None:
    throttle.count(
        f"lab:{request.user.pk}", limit=MAX_QUERIES_PER_MINUTE, seconds=60, message="That is a lot of questions."
    )
    form.owner = str(request.user.pk)
    if form.kinds:
        form.model = catalog.find_model(request.POST.get("model", ""), request.user)
        if form.model.kind not in form.kinds:
            raise Refused(f"{form.model} is not a kind of model that can do this.")


def _render_tool_page(request: Request, form: LabTool) -> HttpResponse:
    models = list(
        LanguageModel.objects.visible_to(request.user).ready().filter(kind__in=form.kinds).only("name", "kind")
    )
    # Unless one is asked for, an n-gram model: it answers at once and takes little memory.
    selected_model = min(models, key=lambda m: (m.name != request.GET.get("model"), m.kind != Kind.NGRAM), default=None)
    for_encoders = type(form) in ENCODER_TOOLS
    tabs = [(tool.slug, tool.label) for tool in TOOLS.values() if (tool in ENCODER_TOOLS) == for_encoders]
    context = {"tool": form, "models": models, "chosen": selected_model, "tabs": tabs, "for_encoders": for_encoders}
    return render(request, "lab/tool.html", context)


@requires(Role.ADMIN)
def train(request: Request) -> HttpResponse:
    def start(form: NgramForm) -> Job:
        options = form.get_options()
        catalog.check_name(options.name)
        return actions.submit("ngram-train", f"Train {options.name}", *form.corpus, request.user, options)

    about = "It takes seconds and needs no GPU. The model can then chat, enter the arena and be explored in the lab."
    return _handle_job_form(request, NgramForm, start, "Train an n-gram model", about, "Train")


@requires(Role.ADMIN)
def check_name(request: Request) -> HttpResponse:
    """What is wrong with a new model's name, if anything. The form asks before it uploads a corpus."""
    try:
        catalog.check_name(request.GET.get("name", ""))
    except Refused as error:
        return JsonResponse({"problem": str(error)})
    return JsonResponse({"problem": ""})


@requires(Role.ADMIN)
def compare_smoothing(request: Request) -> HttpResponse:
    def start(form: StudyForm) -> Job:
        title = f"Orders and smoothing on {form.corpus_name}"
        return actions.submit("ngram-study", title, *form.corpus, request.user, form.get_options())

    return _handle_job_form(
        request, StudyForm, start, "Compare orders and smoothing", TOOLS["smoothing"].about, "Compare"
    )


@requires(Role.ADMIN)
def measure(request: Request) -> HttpResponse:
    def start(form: MeasureForm) -> Job:
        names = [model.name for model in form.cleaned_data["models"]]
        title = f"Perplexity on {form.corpus_name}"
        return actions.submit("perplexity", title, *form.corpus, request.user, PerplexityJob(models=names))

    about = "Choose a text that none of the models was trained on. They are compared in bits per byte."
    return _handle_job_form(request, MeasureForm, start, "Measure perplexity", about, "Measure")


def _handle_job_form(
    request: Request, kind: type[Form], start: Callable[[Form], Job], title: str, about: str, verb: str
) -> HttpResponse:
    initial = {"models": request.GET.getlist("model"), "dataset": request.GET.get("dataset")}
    form = kind(request.POST, request.FILES) if request.method == "POST" else kind(initial=initial)
    if form.is_valid():
        with report_errors_on(form):
            return redirect(start(form))
    return render(request, "lab/job_form.html", {"form": form, "title": title, "about": about, "verb": verb})


@requires(Role.ADMIN)
def download_arpa(request: Request, pk: int) -> HttpResponseBase:
    from inference.ngram.arpa import iter_arpa_chunks

    model = get_object_or_404(LanguageModel.objects.ready(), pk=pk, kind=Kind.NGRAM)
    name = model.name.replace("/", "-")
    return download(
        _compress_chunks(iter_arpa_chunks(actions.open_ngram(model))), f"{name}.arpa.gz", "application/gzip"
    )


def _compress_chunks(chunks: Iterable[bytes]) -> Iterator[bytes]:
    compressor = zlib.compressobj(level=1, wbits=31)
    yield from map(compressor.compress, chunks)
    yield compressor.flush()
