"""How every form is drawn, and how it shows a refusal or a new secret."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from django import forms
from django.conf import settings
from django.forms.renderers import DjangoTemplates
from django.http import HttpRequest

from inference.errors import Refused

SUBMISSION_FIELD = "submission"  # A hidden field that tells one view of a form's page from the next.
SECRET_TO_SHOW = "secret_to_show"
_FLAG = re.compile(r"(?<![\w-])--([a-z][a-z-]*)")


class FormRenderer(DjangoTemplates):
    form_template_name = "_form.html"
    field_template_name = "_field.html"

    @cached_property
    def engine(self) -> Any:
        directories = [settings.ASSETS / "templates", Path(forms.__file__).parent / "templates"]
        return self.backend({"APP_DIRS": False, "DIRS": directories, "NAME": "forms", "OPTIONS": {}})


@contextmanager
def report_errors_on(form: forms.BaseForm) -> Iterator[None]:
    """Show a refusal above the form, so that what was typed stays. Return from inside the block on success."""
    try:
        yield
    except Refused as error:
        form.add_error(None, _FLAG.sub(partial(_get_field_label, form), str(error)))


def _get_field_label(form: forms.BaseForm, flag: re.Match[str]) -> str:
    """An action's message may name a command's option, such as --lora-rank. A form calls it by its field's label."""
    name = flag[1].replace("-", "_")
    return f"“{form[name].label}”" if name in form.fields else flag[0]


def show_secret(request: HttpRequest, secret: str, explanation: str) -> None:
    """Have `{% new_secret %}` show a key or link once, on the page that the view redirects to."""
    request.session[SECRET_TO_SHOW] = {"secret": secret, "explanation": explanation}
