from django.conf import settings
from django.contrib import auth
from django.contrib.auth.hashers import make_password
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.utils.http import url_has_allowed_host_and_scheme
from django.views.decorators.http import require_POST

from inference.errors import Refused
from webapp.accounts import invitations, throttle
from webapp.accounts.access import Request, Role, public, requires
from webapp.accounts.forms import JoinForm, SignInForm
from webapp.accounts.models import User
from webapp.http.forms import report_errors_on


def check_password(request: HttpRequest, username: str, password: str) -> User:
    """Guesses are counted per name and address, so that a guesser does not lock the owner out, and per name."""
    name = User.normalize_username(username).lower()
    limits = {f"sign-in:{name}:{request.META.get('REMOTE_ADDR')}": 10, f"sign-in:{name}": 100}
    for key, limit in limits.items():
        throttle.count(key, limit=limit, seconds=900, message="Too many wrong passwords.")
    user = auth.authenticate(request, username=User.normalize_username(username), password=password)
    if not isinstance(user, User):
        raise Refused("That name and password do not match an active account.")
    for key in limits:
        throttle.clear(key)
    return user


def get_redirect_target(request: HttpRequest) -> str:
    target = request.GET.get("next", "")
    return target if target.startswith("/") and url_has_allowed_host_and_scheme(target, None) else "/"


@public
def sign_in(request: HttpRequest) -> HttpResponse:
    form = SignInForm(request.POST or None)
    if form.is_valid():
        with report_errors_on(form):
            auth.login(request, check_password(request, **form.cleaned_data))
            return redirect(get_redirect_target(request))
    return render(request, "accounts/sign_in.html", {"form": form, "oidc": bool(settings.OIDC_ISSUER)})


@requires(Role.USER)
@require_POST
def sign_out(request: Request) -> HttpResponse:
    auth.logout(request)
    return redirect("accounts:sign_in")


@public
def join(request: HttpRequest, token: str) -> HttpResponse:
    invitation = invitations.find_invitation(token)
    form = JoinForm(request.POST or None, initial={"username": invitation.user})
    form.fields["username"].disabled = invitation.user is not None
    if form.is_valid():
        with report_errors_on(form):
            password_hash = make_password(form.cleaned_data["password"])
            auth.login(
                request, invitations.accept(invitation, form.cleaned_data["username"], password_hash=password_hash)
            )
            return redirect("start")
    context = {"form": form, "invitation": invitation, "token": token, "oidc": bool(settings.OIDC_ISSUER)}
    return render(request, "accounts/join.html", context)
