"""What is worth doing to a version. All but the length bias is found in a sample, so the cost has a bound."""

from collections import Counter
from dataclasses import dataclass

from evaluation.statistics import compute_wilson_interval
from training.records import Record
from webapp.datasets.curation import personal_data
from webapp.datasets.curation.duplicates import DuplicateFinder
from webapp.datasets.models import Version
from webapp.http.pages import format_count

LENGTH_BIAS = 0.6  # the share of longer winners that the whole 95% interval must exceed


@dataclass(frozen=True)
class Advice:
    finding: str
    action: str
    options: dict[str, str]  # of the curation form


def build_advice(version: Version, sample: list[Record]) -> list[Advice]:
    among = f" in a sample of {len(sample):,}" if len(sample) < version.records else ""
    finder, personal, advice = DuplicateFinder(), Counter[str](), []
    for record in sample:
        finder.add(record)
        personal_data.mask_record(record, personal)
    exact, near = (int(duplicates.sum()) for duplicates in finder.find())
    if exact or near:
        duplicates = " and ".join(
            filter(None, [format_count(exact, "exact duplicate"), format_count(near, "near duplicate")])
        )
        advice.append(Advice(f"{duplicates}{among}. A model learns those twice.", "Drop duplicates", {"dedupe": "on"}))
    if cut_off := sum(not all(response.complete for response in record.responses) for record in sample):
        finding = f"{format_count(cut_off, 'record')}{among} with an answer that a token limit cut off."
        advice.append(Advice(finding, "Drop them", {"where": "not cut_off"}))
    if personal:
        finding = f"Personal data{among} ({personal_data.describe_counts(personal)}). A model may repeat it."
        advice.append(Advice(finding, "Mask it", {"mask_personal": "on"}))
    longer, shorter = version.statistics["longer_won"], version.statistics["shorter_won"]
    if (
        longer
        and (compute_wilson_interval(share := longer / (longer + shorter), longer + shorter).low or 0) > LENGTH_BIAS
    ):
        finding = f"The longer response wins {share:.0%} of the pairs, so a model may only learn to write more."
        advice.append(Advice(finding, "Drop much longer winners", {"where": "length_ratio < 1.5"}))
    return advice
