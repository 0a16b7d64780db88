from django.http import HttpResponse, JsonResponse
from django.views.decorators.http import require_POST

from inference.errors import Refused
from webapp.accounts.access import Request, Role, requires
from webapp.chat import attachments


@require_POST
@requires(Role.USER)
def upload_attachment(request: Request) -> HttpResponse:
    if "file" not in request.FILES:
        raise Refused("The request has no file.")
    attachment = attachments.create_attachment(request.user, request.FILES.getlist("file")[0])
    return JsonResponse({"id": attachment.pk, "name": attachment.name})
