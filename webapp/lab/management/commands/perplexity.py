from dataclasses import asdict
from pathlib import Path
from typing import Any

from django.core.management.base import CommandParser

from webapp.catalog import actions as catalog
from webapp.lab import actions, corpora
from webapp.runtime import commands


class Command(commands.Command):
    help = "Measure how well a model predicts a text file."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("model")
        parser.add_argument("file", type=Path, help="plain text in UTF-8")

    def handle(self, *args: Any, model: str, file: Path, **options: Any) -> None:
        language_model = catalog.find_model(model)
        corpus = corpora.gather([(str(file), file)], [], "all")
        with self.show_progress() as progress:
            result = actions.evaluate(language_model, corpus.text, progress)
        actions.record_measurement(language_model, corpus, result)
        lines = [
            f"Bits per byte  {result.bits_per_byte:.4f}",
            f"Perplexity     {result.perplexity:,.3f}",
            f"Entropy        {result.entropy:.4f} bits per token",
            f"Tokens         {result.tokens:,}, of which {result.oov:,} ({result.oov_rate:.1%}) are unknown",
        ]
        if result.oov:
            lines[1] += f" ({result.perplexity_without_oov:,.3f} without unknown words)"
        if result.unseen:
            lines.append(f"The model never saw “{result.unseen}”, and gives it no probability.")
        self.report(asdict(result), "\n".join(lines))
