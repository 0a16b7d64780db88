"""The way from the site's URLs into the django-ninja API, which the first call loads."""

from asgiref.sync import sync_to_async
from django.http import HttpRequest, HttpResponseBase, JsonResponse
from django.views.decorators.csrf import csrf_exempt

from webapp.accounts.access import public
from webapp.accounts.models import User
from webapp.api import views


@public
@csrf_exempt
async def operation(request: HttpRequest, rest: str = "") -> HttpResponseBase:
    return await views.require_api_key(str(request.method))(_dispatch)(request)


@public
@csrf_exempt
async def chat_completions(request: HttpRequest) -> HttpResponseBase:
    """OpenAI lists stored completions at the address that writes new ones."""
    return await (operation if request.method == "GET" else views.chat_completions)(request)


@public
def openapi(request: HttpRequest) -> JsonResponse:
    """Public, since client generators fetch it without a key, and it says nothing about this installation."""
    from webapp.api import routes

    return JsonResponse(routes.get_openapi_schema())


@sync_to_async
def _dispatch(request: HttpRequest, user: User) -> HttpResponseBase:
    from webapp.api import routes

    request.user = user
    return routes.dispatch(request)
