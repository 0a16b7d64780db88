"""Model labelling: one job in which a reward or a judge ranks the responses of a dataset or of a project's tasks."""

_SOURCE_CLASSES: dict[str, str] = {}


def register_project_source(dotted_name: str) -> None:
    """Name the `sources.Source` of a project's tasks. Its app is in a higher layer, and cannot be imported here."""
    _SOURCE_CLASSES["project"] = dotted_name


def get_project_source() -> str:
    return _SOURCE_CLASSES["project"]
