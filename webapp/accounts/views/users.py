"""Admins' pages about people. They write their own log entries, which point to the person."""

from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.utils import timezone
from django.views.decorators.http import require_POST

from inference.errors import Refused
from webapp.accounts import actions, audit, invitations
from webapp.accounts.access import Request, Role, requires
from webapp.accounts.forms import InviteForm
from webapp.accounts.models import AuditEntry, Invitation, User
from webapp.http.forms import show_secret
from webapp.http.pages import paginate


def _show_link(request: Request, link: str, recipient: str) -> HttpResponse:
    days = invitations.LIFETIME.days
    show_secret(
        request, link, f"Send this link to {recipient}. It works once, within {days} days, and is not shown again."
    )
    return redirect("accounts:people")


@requires(Role.ADMIN, logged=False)
def list_users(request: Request) -> HttpResponse:
    form = InviteForm(request.POST or None)
    if form.is_valid():
        link = invitations.invite(**form.cleaned_data)
        audit.record(request.user, "Made an invitation", f"role={form.cleaned_data['role']}")
        return _show_link(request, link, form.cleaned_data["note"] or "the person")
    context = {
        "form": form,
        "page": paginate(request, User.objects.filter(erased=False).order_by("username")),
        "invitations": Invitation.objects.filter(user=None, first_admin=False, expires__gt=timezone.now()),
        "roles": Role.choices,
    }
    return render(request, "accounts/people.html", context)


@requires(Role.ADMIN, logged=False)
@require_POST
def update_user(request: Request, pk: int) -> HttpResponse:
    user = get_object_or_404(User, pk=pk, erased=False)
    role, active = request.POST.get("role"), request.POST.get("active")
    if role is not None and role not in Role.values:
        raise Refused(f"There is no role called {role}.")
    actions.update_user(user, role=role, active=None if active is None else active == "yes")
    audit.record(request.user, "Changed an account", f"Now {user.status_description}", subject=user)
    messages.success(request, f"{user} is {user.status_description}.")
    return redirect("accounts:people")


@requires(Role.ADMIN, logged=False)
@require_POST
def reset_password(request: Request, pk: int) -> HttpResponse:
    user = get_object_or_404(User, pk=pk, erased=False)
    link = invitations.create_password_link(user)
    audit.record(request.user, "Made a password link", subject=user)
    return _show_link(request, link, user.username)


@requires(Role.ADMIN, logged=False)
@require_POST
def withdraw_invitation(request: Request, pk: int) -> HttpResponse:
    if invitation := Invitation.objects.filter(pk=pk).first():
        invitation.delete()
        audit.record(request.user, "Withdrew an invitation", f"role={invitation.role}")
    return redirect("accounts:people")


@requires(Role.ADMIN)
def show_audit_log(request: Request) -> HttpResponse:
    entries = AuditEntry.objects.select_related("user", "subject").order_by("-pk")
    return render(request, "accounts/audit.html", {"page": paginate(request, entries)})
