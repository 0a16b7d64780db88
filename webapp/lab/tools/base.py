from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from asgiref.sync import sync_to_async
from django import forms

from webapp.catalog.models import Kind, LanguageModel
from webapp.lab.forms import SCORERS
from webapp.runtime import engine

if TYPE_CHECKING:
    from inference.protocol import Query

Reply = TypeVar("Reply")
MAX_CHARACTERS = 2000
MAX_LINES = 12


class TextField(forms.CharField):
    def __init__(self, label: str, initial: str, rows: int = 3, limit: int = MAX_CHARACTERS, **options: Any) -> None:
        widget = forms.Textarea({"rows": rows, "spellcheck": "false", "dir": "auto"})
        super().__init__(label=label, initial=initial, max_length=limit, widget=widget, **options)
        del self.widget.attrs["maxlength"]  # a browser would silently cut what is pasted

    def to_python(self, value: Any) -> str:
        return (super().to_python(value) or "").replace("\r\n", "\n")


class LinesField(TextField):
    def __init__(self, label: str, *initial: str) -> None:
        super().__init__(label, "\n".join(initial), rows=len(initial) + 1, help_text="One on each line.")

    def clean(self, value: Any) -> list[str]:
        lines = [line.strip() for line in super().clean(value).split("\n") if line.strip()]
        if len(lines) > MAX_LINES:
            raise forms.ValidationError(f"That is {len(lines)} lines, and the limit is {MAX_LINES}.")
        return lines


class LabTool(forms.Form):
    """A form, and the answer to it, which the template lab/_SLUG.html draws."""

    slug: ClassVar[str]
    label: ClassVar[str]
    about: ClassVar[str]
    kinds: ClassVar[tuple[Kind, ...]] = SCORERS  # of the models that can answer; none if it needs no model

    model: LanguageModel
    owner: str  # of the requests to the engine

    async def compute_result(self, **values: Any) -> dict[str, Any]:
        raise NotImplementedError

    @property
    def is_ngram(self) -> bool:
        return self.model.kind == Kind.NGRAM

    async def query_model(self, query: type["Query[Reply]"], **fields: Any) -> Reply:
        spec = await sync_to_async(self.model.to_spec)()
        return await engine.get_client().query_async(query(model=spec, owner=self.owner, **fields))
