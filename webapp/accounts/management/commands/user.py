from argparse import BooleanOptionalAction
from typing import Any

from django.core.management.base import CommandParser
from django.db import transaction

from webapp.accounts import actions, audit, invitations, keys
from webapp.accounts.models import Role, User
from webapp.runtime import commands


class Command(commands.Command):
    help = "Create or update an account."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("name")
        parser.add_argument("--role", choices=Role.values, help="for a new account, the default is user")
        parser.add_argument("--api-key", action="store_true", help="make a new API key")
        parser.add_argument("--reset-password", action="store_true", help="print a link that sets the password")
        parser.add_argument("--active", action=BooleanOptionalAction, help="enable or disable the account")

    @transaction.atomic
    def handle(self, *args: Any, name: str, role: str | None, active: bool | None, **options: Any) -> None:
        existing = User.objects.filter(username__iexact=name, erased=False).first()
        user = existing or actions.create_user(name, role or Role.USER)
        actions.update_user(user, role=role, active=active)
        is_new = user.is_active and not existing
        key = keys.create(user, "Command line") if options["api_key"] else None
        link = invitations.create_password_link(user) if options["reset_password"] or is_new else None
        changes = [f"Now {user.status_description}", *["a new key"] * bool(key), *["a password link"] * bool(link)]
        audit.record(None, "Changed an account" if existing else "Made an account", ", ".join(changes), subject=user)
        lines = [f"{user} is {user.status_description}."]
        lines += [f"Set the password with this one-time link: {link}"] * bool(link) + [f"API key: {key}"] * bool(key)
        self.report({"name": user.username, "role": user.role, "api_key": key, "link": link}, "\n".join(lines))
