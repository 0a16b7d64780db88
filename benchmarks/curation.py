"""The accuracy of deduplication and of masking, on public data.

python -m benchmarks.curation duplicates --banking77 TRAIN.csv --gsm8k TEST.jsonl
python -m benchmarks.curation false_alarms FILE...      # JSON Lines, CSV or text that holds no personal data
python -m benchmarks.curation misses --gsm8k TEST.jsonl  # needs Faker, which makes up the personal data
"""

import argparse
import csv
import random
import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import orjson

from training.records import Record, Response
from webapp.datasets.curation.duplicates import find_duplicates
from webapp.datasets.curation.personal_data import mask_text

Row = tuple[str, str]  # prompt, answer
INSTRUCTION = (
    "You work at the help desk of a bank. Read the message below with care, decide which queue should handle it, and "
    "reply with the name of that queue alone, in lower case, with no explanation and no punctuation. The message: "
)
NAMES = ("Ana", "Ben", "Chen", "Dara", "Eli", "Femi", "Gus", "Hana", "Ivo", "Jun")
GOODS = ("pens", "cups", "books", "eggs", "plums", "tiles", "nails", "seeds")
LOCALES = ("en_US", "en_GB", "fr_FR", "de_DE", "ja_JP", "zh_CN", "pt_BR", "en_IN")
SAMPLE_SIZE = 250  # of each kind of personal data, for each locale


def change_format(row: Row, rng: random.Random) -> Row:
    return "  ".join(row[0].upper().split()).rstrip("?."), row[1]


def append_word(row: Row, rng: random.Random) -> Row:
    return f"{row[0]} {rng.choice(('Thanks', 'please'))}", row[1]


def add_typo(row: Row, rng: random.Random) -> Row:
    """Double a letter of one word in the prompt's last 80 characters."""
    words = [match for match in re.finditer("[a-z]{2,}", row[0]) if match.end() > len(row[0]) - 80]
    position = rng.choice(words).end() - 1 if words else 0
    return row[0][: position + 1] + row[0][position:], row[1]


EDITS: tuple[Callable[[Row, random.Random], Row], ...] = (change_format, append_word, add_typo)


def generate_word_problems(count: int) -> list[Row]:
    rng, problems = random.Random(0), {}
    while len(problems) < count:
        name, goods, start, bought = rng.choice(NAMES), rng.choice(GOODS), rng.randrange(2, 99), rng.randrange(2, 99)
        prompt = (
            f"{name} keeps {start} {goods} in a box at home and buys {bought} more of them at the market on the way "
            f"back from work. How many {goods} does {name} have at the end of the day?"
        )
        problems[prompt] = f"Add what was bought to what was in the box: {start} + {bought} = {start + bought}."
    return list(problems.items())


def read_gsm8k(path: Path) -> list[Row]:
    return [(row["question"], row["answer"]) for row in map(orjson.loads, path.read_bytes().splitlines())]


def report_duplicates(name: str, rows: list[Row]) -> None:
    """Plant one edited copy of 30% of the rows. An original that is dropped counts against precision."""
    rng = random.Random(0)
    rows = list({(re.sub(r"\W+", " ", row[0].lower()).strip(), row[1]): row for row in rows}.values())
    planted = [(EDITS[index % 3], row) for index, row in enumerate(rng.sample(rows, len(rows) * 3 // 10))]
    all_rows = rows + [edit(row, rng) for edit, row in planted]
    records = (Record([{"role": "user", "content": prompt}], [Response(answer)]) for prompt, answer in all_rows)
    originals = find_duplicates(records)
    lost = [
        (rows[original], rows[index]) for index, original in enumerate(originals[: len(rows)]) if original is not None
    ]
    totals = Counter(edit.__name__ for edit, _ in planted)
    pairs = zip(planted, originals[len(rows) :], strict=True)
    hits = Counter(edit.__name__ for (edit, _), original in pairs if original is not None)
    recalls = ", ".join(f"{edit} {hits[edit] / total:.1%}" for edit, total in totals.items())
    print(f"{name}: {len(rows):,} originals, {len(planted):,} planted, {len(lost):,} originals dropped")
    precision, recall = hits.total() / (hits.total() + len(lost)), hits.total() / len(planted)
    print(f"  precision {precision:.1%}, recall {recall:.1%} ({recalls})")
    for first, second in rng.sample(lost, min(len(lost), 4)):
        print(f"  dropped {second[0][-90:]!r} for {first[0][-90:]!r}")


def measure_duplicates(options: argparse.Namespace) -> None:
    with options.banking77.open(encoding="utf-8", newline="") as file:
        messages = [(row["text"], row["category"]) for row in csv.DictReader(file)]
    report_duplicates("Banking77", messages)
    report_duplicates("Banking77 behind an instruction", [(INSTRUCTION + text, label) for text, label in messages])
    report_duplicates("GSM8K", read_gsm8k(options.gsm8k))
    report_duplicates("Word problems from a template", generate_word_problems(2000))


def iter_texts(path: Path) -> Iterator[str]:
    """Yield each row of JSON Lines, or each line of any other file."""
    for line in path.read_text("utf-8-sig").split("\n"):
        if line.strip():
            yield "\n".join(map(str, orjson.loads(line).values())) if path.suffix == ".jsonl" else line


def report_false_alarms(name: str, texts: list[str]) -> None:
    altered = [masked for text in texts if (masked := mask_text(text)) != text]
    print(f"{name}: {len(altered):,} of {len(texts):,} texts altered")
    for masked in altered[:5]:
        print("  ", re.findall(r".{0,40}\[(?:PHONE|CARD|EMAIL|KEY)\].{0,20}", masked)[:1])


def measure_false_alarms(options: argparse.Namespace) -> None:
    for path in options.files:
        report_false_alarms(path.name, list(iter_texts(path)))
    rng = random.Random(0)
    for limit in 100, 1000, 10_000:
        lists = [" ".join(str(rng.randrange(limit)) for _ in range(8)) for _ in range(2000)]
        report_false_alarms(f"Eight integers below {limit:,}", lists)


def measure_misses(options: argparse.Namespace) -> None:
    """Put each made-up value between two sentences of a GSM8K question. It is missed unless all of it is masked."""
    from faker import Faker

    rng, questions = random.Random(0), [question for question, _ in read_gsm8k(options.gsm8k)]
    misses: Counter[tuple[str, str]] = Counter()
    for locale in LOCALES:
        faker = Faker(locale)
        faker.seed_instance(options.seed)
        kinds = {
            "e-mail address": ("Write to {}.", faker.email),
            "card number": ("Charge it to {} 12/29.", faker.credit_card_number),
            "labelled phone number": ("Phone: {}.", faker.phone_number),
            "bare phone number": ("Mine is {} today.", faker.phone_number),
        }
        for kind, (sentence, generate) in kinds.items():
            for _ in range(SAMPLE_SIZE):
                text = f"{rng.choice(questions)} {sentence.format(generate())} {rng.choice(questions)}"
                expected = re.escape(sentence).replace(r"\{\}", r"\[[A-Z]+\]")
                misses[kind, locale] += not re.search(expected, mask_text(text))
    for kind in kinds:
        by_locale = ", ".join(f"{locale} {misses[kind, locale] / SAMPLE_SIZE:.0%}" for locale in LOCALES)
        total = sum(misses[kind, locale] for locale in LOCALES)
        print(f"{kind}: {total / SAMPLE_SIZE / len(LOCALES):.1%} missed ({by_locale})")


def main() -> None:
    steps = {"duplicates": measure_duplicates, "false_alarms": measure_false_alarms, "misses": measure_misses}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=steps)
    parser.add_argument("files", type=Path, nargs="*")
    parser.add_argument("--banking77", type=Path)
    parser.add_argument("--gsm8k", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    steps[options.step](options)


if __name__ == "__main__":
    main()
