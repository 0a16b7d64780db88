from webapp.catalog.models import Kind, LanguageModel
from webapp.jobs.options import JobOptions, define_option

NO_ENCODER = "none"
EMBEDDING_KINDS = (Kind.ENCODER, Kind.ENDPOINT)


def list_encoder_choices() -> list[tuple[str, str]]:
    models = LanguageModel.objects.visible_to(None).ready().filter(kind__in=EMBEDDING_KINDS).order_by("kind", "name")
    choices = [(model.name, f"{model} ({model.get_kind_display()})") for model in models]
    return [("", "As before (none for a new collection)"), *choices, (NO_ENCODER, "None: full-text search only")]


class ImportOptions(JobOptions):
    name: str = define_option(
        positional=True, label="Collection", help="A new name, or that of a collection to update."
    )
    encoder: str = define_option(
        "",
        refers_to="model",
        choices=list_encoder_choices,
        metavar="MODEL",
        help="A sentence encoder from the catalog, whose embeddings let search find other wordings. Or “none”.",
    )
    replace: bool = define_option(
        False, label="Replace all documents", help="Remove every document that is not among these files."
    )
    remove: list[str] = define_option([], metavar="PATH", help="A document to remove.")


class ImportJob(ImportOptions):
    uploads: list[tuple[str, str]] = define_option([], internal=True)  # each file's name and storage key
