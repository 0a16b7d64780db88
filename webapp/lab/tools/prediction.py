from typing import Any

from inference.ngram.prose import find_partial_word
from webapp.lab.tools.base import LabTool, TextField

PREDICTION_COUNT = 8


class PredictTool(LabTool):
    slug, label = "predict", "Next word"
    about = "Like a phone keyboard, the model finishes the word that you are typing, or guesses the next one."

    text = TextField("Text", "It is not ", strip=False, required=False, help_text="Press a suggestion to take it.")

    async def compute_result(self, **values: Any) -> dict[str, Any]:
        from inference.ngram.queries import Complete

        prefix = find_partial_word(values["text"])
        completions = await self.query_model(
            Complete, text=values["text"].removesuffix(prefix), prefix=prefix, count=PREDICTION_COUNT
        )
        guesses = [(guess.word, guess.probability) for guess in completions.guesses]
        return {"guesses": guesses, "keys": completions.guesses[:3], "prefix": prefix}


class SpellingTool(LabTool):
    slug, label = "spelling", "Spelling"
    about = "A word is corrected where a similar one fits its neighbours so much better that a slip is likelier."

    text = TextField("Text", "Why is he so confidant that the functoin will retrun more then one value?", strip=False)

    async def compute_result(self, **values: Any) -> dict[str, Any]:
        from inference.ngram.queries import Correct

        text, parts, stop = values["text"], [], 0
        for correction in await self.query_model(Correct, text=text):
            parts.append((text[stop : correction.start], correction))
            stop = correction.stop
        return {"parts": parts, "rest": text[stop:]}
