from typing import Any

from asgiref.sync import sync_to_async

from inference.ngram.starter import load_python_docs
from webapp.lab import actions, panels
from webapp.lab.forms import StudyOptionsForm
from webapp.lab.tools.base import LabTool, TextField


class SmoothingTool(StudyOptionsForm, LabTool):
    slug, label = "smoothing", "Smoothing"
    about = "Models of each order and smoothing are trained on nine tenths of a corpus and tested on the last tenth."
    kinds = ()

    text = TextField(
        "Corpus", "", rows=4, limit=500_000, required=False, help_text="Left empty, it is Python's language reference."
    )

    async def compute_result(self, **values: Any) -> dict[str, Any]:
        def run_study() -> dict[str, Any]:
            text = values["text"] or load_python_docs()
            options = self.get_options().to_ngram_options()
            return panels.build_study_context(actions.compare_smoothing(text, options, lambda *_: None, guesses=400))

        return await sync_to_async(run_study)()
