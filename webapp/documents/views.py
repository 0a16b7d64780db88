from django.db.models import Q
from django.http import Http404, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.template.loader import render_to_string
from django.views.decorators.http import require_GET, require_http_methods, require_POST

from webapp.accounts.access import Request, Role, requires
from webapp.accounts.models import User
from webapp.catalog.models import Deployment
from webapp.documents import actions
from webapp.documents.archives import clean_path
from webapp.documents.models import Collection, Document
from webapp.documents.search import search_passages
from webapp.http import pages
from webapp.http.forms import report_errors_on
from webapp.jobs.models import Job

SEARCH_RESULT_COUNT = 10
LISTED_VERSION_COUNT = 20
PASSAGES_PER_PAGE = 100


@require_GET
@requires(Role.ADMIN)
def list_collections(request: Request) -> HttpResponse:
    page = pages.paginate(request, Collection.objects.select_related("encoder"))
    return render(request, "documents/list.html", {"page": page})


@require_http_methods(["GET", "POST"])
@requires(Role.ADMIN)
def import_documents(request: Request) -> HttpResponse:
    from webapp.documents.forms import ImportForm  # It loads pydantic, which start-up does without.

    if request.method == "POST":
        form = ImportForm(request.POST, request.FILES)
    else:
        form = ImportForm(initial={"name": request.GET.get("name", "")})
    if form.is_valid():
        with report_errors_on(form):
            return redirect(actions.start_import(form.get_options(), form.cleaned_data["files"], request.user))
    return render(request, "documents/import.html", {"form": form})


@require_GET
@requires(Role.ADMIN)
def show_collection(request: Request, pk: int) -> HttpResponse:
    collection = get_object_or_404(Collection.objects.select_related("encoder", "job"), pk=pk)
    query = request.GET.get("q", "").strip()
    results = search_passages(pk, query, SEARCH_RESULT_COUNT, str(request.user.pk))
    context = {
        "collection": collection,
        "query": query,
        "results": [(result, result.passage.to_prompt_passage().url) for result in results],
        "page": pages.paginate(request, collection.documents.filter(status=Document.Status.CURRENT).order_by("path")),
        "versions": collection.versions.select_related("created_by")[:LISTED_VERSION_COUNT],
    }
    return render(request, "documents/collection.html", context)


@require_GET
@requires(Role.USER)
def show_document(request: Request, pk: int) -> HttpResponse:
    """Show the page of the document that holds the passage whose anchor is `?passage=`."""
    documents = Document.objects.filter(collection=pk, status=Document.Status.CURRENT)
    document = documents.filter(path=clean_path(request.GET.get("path", ""))).first()
    if document is None or not can_read_collection(request.user, pk):
        raise Http404
    passages = list(document.passages.order_by("pk").only("document", "heading", "text"))
    anchor = request.GET.get("passage")
    index = next((index for index, passage in enumerate(passages) if passage.anchor == anchor), None)
    page = pages.paginate(request, passages, PASSAGES_PER_PAGE)
    if index is not None and "page" not in request.GET:
        page = page.paginator.page(index // PASSAGES_PER_PAGE + 1)
    context = {"document": document, "page": page, "is_passage_gone": anchor and index is None}
    return render(request, "documents/document.html", context)


def can_read_collection(user: User, collection_id: int) -> bool:
    """Return whether `user` is an admin, or may call a deployment that answers from the collection."""
    is_served = Q(live__collection=collection_id) | Q(candidate__collection=collection_id, traffic__gt=0)
    return user.is_admin or Deployment.objects.visible_to(user).filter(is_served).exists()


@require_POST
@requires(Role.ADMIN)
def remove_document(request: Request, pk: int) -> HttpResponse:
    from webapp.documents.options import ImportOptions

    options = ImportOptions(name=get_object_or_404(Collection, pk=pk).name, remove=[request.POST.get("path", "")])
    return redirect(actions.start_import(options, [], request.user))


@require_POST
@requires(Role.ADMIN)
def delete_collection(request: Request, pk: int) -> HttpResponse:
    actions.delete_collection(get_object_or_404(Collection, pk=pk))
    return redirect("documents:list")


def render_job_result(request: Request, job: Job) -> str:
    if job.kind != actions.IMPORT_JOB_KIND or job.status != Job.Status.DONE:
        return ""
    collection = Collection.objects.filter(pk=job.result["collection_id"]).first()
    return render_to_string("documents/_job_result.html", {"result": job.result, "collection": collection})
