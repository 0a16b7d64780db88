import math
from dataclasses import dataclass
from typing import Any

from django import forms

from webapp.catalog.models import Kind
from webapp.lab.tools.base import LabTool, LinesField, TextField

PLOT_RADIUS, MARKER_RADIUS = 78, 11  # in the units of the plots in lab/_senses.html, which span -100 to 100


class EncoderTool(LabTool):
    kinds = (Kind.ENCODER,)


class FillTool(EncoderTool):
    slug, label = "fill", "Masked word"
    about = "An encoder reads both sides of a gap to guess what fills it."

    text = TextField("Text", "She poured the [MASK] into a cup and drank it.", help_text="Write [MASK] for each gap.")

    async def compute_result(self, **values: Any) -> dict[str, Any]:
        from inference.encoder.queries import FillMask

        return {"gaps": await self.query_model(FillMask, text=values["text"], count=8)}


class FollowsTool(EncoderTool):
    slug, label = "follows", "Next sentence"
    about = "BERT was also trained to tell whether one sentence comes straight after another."

    first = TextField("First sentence", "The kettle began to whistle.", rows=2)
    second = TextField("Second sentence", "He took it off the stove and made the tea.", rows=2)

    async def compute_result(self, **values: Any) -> dict[str, Any]:
        from inference.encoder.queries import Follows

        return {"probability": await self.query_model(Follows, **values)}


class SimilarTool(EncoderTool):
    slug, label = "similar", "Similar sentences"
    about = "Each sentence becomes a vector, and the cosine between two vectors says how alike they are."

    texts = LinesField(
        "Sentences", "A dog is running in the park.", "A puppy plays outside.", "Interest rates rose again."
    )

    async def compute_result(self, **values: Any) -> dict[str, Any]:
        from inference.encoder.queries import Similarity

        return {"rows": _build_heatmap_rows(values["texts"], await self.query_model(Similarity, **values))}


class SensesTool(EncoderTool):
    slug, label = "senses", "Word senses"
    about = "A word's vector depends on the words around it, so its senses move apart from layer to layer."

    word = forms.CharField(max_length=100, initial="bank")
    texts = LinesField(
        "Sentences with that word",
        "We sat on the bank of the river.",
        "Reeds grew along the muddy bank of the stream.",
        "The bank refused to lend him the money.",
        "She paid the cheque into her bank on Monday.",
    )

    async def compute_result(self, **values: Any) -> dict[str, Any]:
        from inference.encoder.queries import Senses

        senses = await self.query_model(Senses, **values)
        return {"rows": _build_heatmap_rows(values["texts"], senses.cosines), "panels": _build_panels(senses.layers)}


def _build_heatmap_rows(texts: list[str], cosines: list[list[float]]) -> list[tuple[str, list[tuple[float, int]]]]:
    cells = [[(cosine, min(max(int(cosine * 6), 0), 5)) for cosine in row] for row in cosines]
    return list(zip(texts, cells, strict=True))


@dataclass
class Marker:
    x: int
    y: int
    numbers: list[int]  # of the sentences that lie there


def _build_panels(layers: list[list[tuple[float, float]]]) -> list[list[Marker]]:
    """Every layer at one scale. Points that would hide each other share a marker."""
    scale = PLOT_RADIUS / max(0.05, *(abs(value) for points in layers for point in points for value in point))
    panels = []
    for points in layers:
        markers: list[Marker] = []
        for number, (x, y) in enumerate(points, 1):
            position = round(x * scale), round(y * scale)
            if near := next((m for m in markers if math.dist((m.x, m.y), position) < MARKER_RADIUS), None):
                near.numbers.append(number)
            else:
                markers.append(Marker(*position, [number]))
        panels.append(markers)
    return panels
