"""A person's own account."""

import tempfile

from django.conf import settings
from django.contrib import auth, messages
from django.http import HttpResponse
from django.http.response import HttpResponseBase
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_POST

from inference.errors import Refused
from webapp.accounts import keys, personal
from webapp.accounts.access import Request, Role, requires
from webapp.accounts.forms import PasswordForm
from webapp.accounts.views.authentication import check_password
from webapp.http.downloads import download_file
from webapp.http.forms import report_errors_on, show_secret
from webapp.runtime import addresses


@requires(Role.USER)
def show_account(request: Request) -> HttpResponse:
    form = PasswordForm(request.POST or None)
    if form.is_valid():
        with report_errors_on(form):
            user = check_password(request, request.user.username, form.cleaned_data["current"])
            user.set_password(form.cleaned_data["password"])
            user.save(update_fields=["password"])
            auth.update_session_auth_hash(request, user)
            messages.success(request, "Your password is changed, and your other browsers are signed out.")
            return redirect("accounts:account")
    context = {
        "form": form,
        "keys": request.user.api_keys.order_by("pk"),
        "api_url": addresses.build_public_url("/v1"),
        "oidc": bool(settings.OIDC_ISSUER),
    }
    return render(request, "accounts/account.html", context)


@requires(Role.USER)
@require_POST
def create_key(request: Request) -> HttpResponse:
    name = request.POST.get("name", "").strip()[:100] or "Unnamed key"
    show_secret(request, keys.create(request.user, name), "Copy this key now. It is not shown again.")
    return redirect("accounts:account")


@requires(Role.USER)
@require_POST
def revoke_key(request: Request, pk: int) -> HttpResponse:
    get_object_or_404(request.user.api_keys, pk=pk).delete()
    return redirect("accounts:account")


@requires(Role.USER)
def export(request: Request) -> HttpResponseBase:
    archive = tempfile.TemporaryFile()  # noqa: SIM115  (the response closes it)
    personal.export(request.user, archive)
    archive.seek(0)
    return download_file(archive, "whetstone-data.zip", "application/zip")


@requires(Role.USER)
@require_POST
def erase(request: Request) -> HttpResponse:
    if request.POST.get("name") != request.user.username:
        raise Refused("To delete your account, type its name exactly.")
    personal.erase(request.user)
    auth.logout(request)
    messages.success(request, "Your account is deleted.")
    return redirect("accounts:sign_in")
