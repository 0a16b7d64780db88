from typing import Any

from django import forms
from django.contrib.auth.password_validation import validate_password

from webapp.accounts.models import Role


def _make_password_field(autocomplete: str, **options: Any) -> forms.CharField:
    widget = forms.PasswordInput({"autocomplete": autocomplete})
    return forms.CharField(strip=False, max_length=1000, widget=widget, **options)


def _make_name_field() -> forms.CharField:
    widget = forms.TextInput({"autocomplete": "username", "autocapitalize": "none", "autofocus": True})
    return forms.CharField(label="Name", max_length=64, widget=widget)


def _make_new_password_field(label: str) -> forms.CharField:
    return _make_password_field(
        "new-password", label=label, validators=[validate_password], help_text="At least 8 characters."
    )


class SignInForm(forms.Form):
    username = _make_name_field()
    password = _make_password_field("current-password")


class JoinForm(forms.Form):
    username = _make_name_field()
    password = _make_new_password_field("Password")


class PasswordForm(forms.Form):
    current = _make_password_field("current-password", label="Current password")
    password = _make_new_password_field("New password")


class InviteForm(forms.Form):
    note = forms.CharField(label="Who it is for", max_length=100, required=False)
    role = forms.ChoiceField(choices=Role.choices)
