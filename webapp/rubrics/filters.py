"""A criterion's `where`, in the language of dataset filters. Needs no Django, so a scorer can be pickled."""

import re
from collections.abc import Callable

from training.records import Record
from webapp.datasets.curation.expressions import VARIABLES, RecordFilter


def compile_filter(expression: str) -> Callable[[Record], bool]:
    """A rubric belongs to no dataset, so any name that is no variable is a column, null where a record lacks it."""
    return RecordFilter(expression, set(re.findall(r"\w+", expression)) - VARIABLES.keys())
