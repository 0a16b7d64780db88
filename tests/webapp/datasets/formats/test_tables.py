import csv
import gzip
import io
import json
import zipfile

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from inference.errors import Refused
from tests.support.datasets import make_assistant_turn, make_ranking, make_user_turn, read, write
from webapp.datasets import formats
from webapp.datasets.formats import base, tables

HEADER = ["prompt", "response"]
CELLS = [["NA", "007"], ['Say "hi", twice; please', "<b>hi</b>\n\nhi"], ["Größe?", "=1+1"]]
ROWS = [dict(zip(HEADER, row, strict=True)) for row in CELLS]
RECORDS = [make_ranking(*row) for row in CELLS]


def write_delimited(rows, **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return buffer.getvalue()


def write_workbook(*sheets):
    book = openpyxl.Workbook()
    for rows in sheets:
        sheet = book.create_sheet()
        for number, row in enumerate(rows, 1):
            for column, value in enumerate(row, 1):
                cell = sheet.cell(number, column, value)
                cell.data_type = "s" if isinstance(value, str) else cell.data_type
    book.save(buffer := io.BytesIO())
    return buffer.getvalue()


def write_parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), buffer := io.BytesIO())
    return buffer.getvalue()


CSV = write_delimited([HEADER, *CELLS])
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
SAVED = {
    "plain.csv": CSV,
    "bom.CSV": "\ufeff" + CSV,
    "crlf.csv": CSV.replace("\n", "\r\n"),
    "cr.csv": write_delimited([HEADER, *CELLS], lineterminator="\r", quoting=csv.QUOTE_ALL),
    "semicolons.csv": write_delimited([HEADER, *CELLS], delimiter=";"),
    "sep-line.csv": "sep=;\n" + write_delimited([HEADER, *CELLS], delimiter=";"),
    "tabs.tsv": write_delimited([HEADER, *CELLS], delimiter="\t"),
    "tabs.txt": write_delimited([HEADER, *CELLS], delimiter="\t"),
    "header.csv": write_delimited([[" Prompt ", "RESPONSE "], *CELLS]),
    "empty-rows.csv": write_delimited([[], HEADER, CELLS[0], [], ["", " "], *CELLS[1:], ["", ""]]),
    "title.csv": write_delimited([["Prompts, checked"], [], HEADER, *CELLS], delimiter=";"),
    "known-title.csv": write_delimited([["Prompts", ""], HEADER, *CELLS]),
    "trailing-separator.csv": write_delimited([[*row, ""] for row in [HEADER, *CELLS]]),
    "packed.csv.gz": gzip.compress(CSV.encode()),
    "lines.jsonl": "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
    "lines.json": LINES,
    "no-suffix": LINES,
    "packed.jsonl.gz": gzip.compress(LINES.encode()),
    "array.json": json.dumps(ROWS),
    "array.jsonl": json.dumps(ROWS, indent=2),
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "wrapped.json": json.dumps({"version": 2, "data": ROWS, "note": {"a": []}}),
    "nan.jsonl": "".join(json.dumps(row | {"input": float("nan")}) + "\n" for row in ROWS),
    "book.xlsx": write_workbook([["Read me first"]], [["A title"], [], HEADER, *CELLS]),
    "table.parquet": write_parquet(ROWS),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, name):
    assert read(tmp_path / name, SAVED[name]) == (RECORDS, {})


def test_rows_are_numbered_as_their_owner_sees_them(tmp_path):
    table = [["Title"], [], HEADER, ["two\nlines", "A"], ["no answer", ""], ["Q", "A", "stray"]]
    assert list(read(tmp_path / "a.csv", write_delimited(table))[1]) == [5, 6]
    assert list(read(tmp_path / "a.xlsx", write_workbook(table))[1]) == [5]
    assert list(read(tmp_path / "b.xlsx", write_workbook([[], [], HEADER, ["Q", "A"], ["Q"]]))[1]) == [5]
    _, skipped = read(tmp_path / "a.jsonl", f'{{"broken\n{LINES}\n{{"prompt": "Q", "resp')
    assert list(skipped) == [1, 6]
    assert skipped[6].startswith("not valid JSON")
    _, skipped = read(tmp_path / "a.json", json.dumps([*ROWS, {"prompt": "\udc00", "response": "A"}]))
    assert "lone surrogate" in skipped[4]


def test_a_workbook_shows_numbers_as_excel_does(tmp_path):
    assert read(tmp_path / "a.xlsx", write_workbook([HEADER, [12, 0.1], ["Q", True]]))[0] == [
        make_ranking("12", "0.1"),
        make_ranking("Q", "TRUE"),
    ]


def test_quotes_in_an_unquoted_tsv_are_text(tmp_path):
    cells = [['"Hello," he said', "A"], ['"Opened here', "B"], ['and closed here"', "C"], ["Q", '"never closed']]
    content = "".join("\t".join(row) + "\n" for row in [HEADER, *cells])
    assert read(tmp_path / "a.tsv", content) == ([make_ranking(*row) for row in cells], {})


def test_one_column_keeps_its_commas(tmp_path):
    records, _ = read(tmp_path / "a.csv", 'Prompt\nFirst, second\n"Third,\nfourth"\n')
    assert [record.prompt for record in records] == ["First, second", "Third,\nfourth"]


@pytest.mark.parametrize("content", [",prompt\n0,Q\n1,R\n", "prompt;\nQ;\nR;\n", "My prompts\n\nprompt\nQ\nR"])
def test_one_named_column_may_have_nameless_ones_beside_it(tmp_path, content):
    records, skipped = read(tmp_path / "a.csv", content)
    assert ([record.context for record in records], skipped) == ([[make_user_turn("Q")], [make_user_turn("R")]], {})


@pytest.mark.parametrize("spell", [json.dumps, repr])
def test_a_cell_may_hold_a_conversation(tmp_path, spell):
    row = [spell([make_user_turn("Q"), make_assistant_turn(text)]) for text in ("A", "B")]
    assert read(tmp_path / "a.csv", write_delimited([["chosen", "rejected"], row])) == (
        [make_ranking("Q", "A", "B")],
        {},
    )


def test_a_familiar_word_among_the_data_is_no_header(tmp_path):
    path = write(tmp_path / "a.csv", "art,satz\nfact,one\nquestion,two\n")
    assert [row for _, row in tables.read_rows(path, {"question"})] == [
        {"art": "fact", "satz": "one"},
        {"art": "question", "satz": "two"},
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", "", "is empty"),
        ("a.csv", "\n \n", "no rows of data"),
        ("a.csv", "prompt,response\n", "no rows of data"),
        ("a.json", "[]", "no rows of data"),
        ("a.jsonl", "not json\n", "Row 1: not valid JSON"),
        ("a.json", json.dumps(ROWS, indent=1)[:-30], "not valid JSON at line 1[0-9]"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.csv", CSV.encode("cp1252"), "not UTF-8 text, near .*Gr"),
        ("a.csv", 'prompt,response\nQ,A\n"Q,A\nQ,A\n', "Row 3 .* not closed"),
        ("a.csv", "prompt,Prompt\nQ,A\n", "two columns named prompt"),
        ("a.csv.gz", SAVED["packed.csv.gz"][:-10], "damaged or incomplete gzip"),
        ("a.xlsx", SAVED["book.xlsx"][:-100], "not a readable .xlsx"),
        ("a.parquet", SAVED["table.parquet"][:-10], "damaged or incomplete Parquet"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_unreadable_file_is_refused_with_the_cause(tmp_path, name, content, message):
    with pytest.raises(Refused, match=message):
        read(tmp_path / name, content)


def test_sizes_are_limited_before_and_after_unpacking(tmp_path, monkeypatch):
    monkeypatch.setattr(base, "MAX_BYTES", base.MIB)
    monkeypatch.setattr(base, "MAX_WORKBOOK_BYTES", base.MIB)
    large = LINES * 20_000
    with zipfile.ZipFile(book := io.BytesIO(SAVED["book.xlsx"]), "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/padding.xml", large)
    repeated = write_parquet([{"prompt": "Q" * 2000}] * 1000)
    files = {"a.jsonl": large, "a.jsonl.gz": gzip.compress(large.encode()), "a.xlsx": book.getvalue()}
    for name, content in (files | {"a.parquet": repeated}).items():
        with pytest.raises(Refused, match="more than the limit of 1 MiB"):
            read(tmp_path / name, content)


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv"])
def test_a_row_has_a_longest_length(tmp_path, monkeypatch, name):
    monkeypatch.setattr(base, "MAX_ROW_CHARACTERS", 1000)
    row = {"prompt": "Q" * 2 * base.MIB}
    content = {"a.jsonl": [ROWS[0], row], "a.json": json.dumps([ROWS[0], row]), "a.csv": f"prompt\n{row['prompt']}"}
    with pytest.raises(Refused, match=r"Row 2 .* longer than the limit"):
        read(tmp_path / name, content[name])


def test_an_ambiguous_separator_has_to_be_stated(tmp_path):
    path, mapping = write(tmp_path / "a.csv", "a;b,c\n1;2,3\n"), {"prompt": "c"}
    with pytest.raises(Refused, match="separated by ',' or by ';'"):
        read(path)
    assert read(path, mapping=mapping, separator=",")[0] == [make_ranking("3", meta={"a_b": "1;2"})]


def test_a_workbook_that_repeats_one_long_string_is_refused_unread(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "a.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", f"<sst><si><t>prompt</t></si><si><t>{'Q' * 30_000}</t></si></sst>")
        cells = '<x:row><x:c t="s"><x:v>1</x:v></x:c></x:row>' * 2000
        archive.writestr("xl/worksheets/sheet1.xml", f'<x:sheetData xmlns:x="x">{cells}</x:sheetData>')
    with pytest.raises(Refused, match="unpacks to 57 MiB, more than the limit of 200 times"):
        read(path)


def test_a_parquet_file_that_expands_hugely_takes_little_memory(tmp_path):
    def make_repeated_column(count):
        return pyarrow.DictionaryArray.from_arrays(pyarrow.array([0] * count, "int32"), ["Q" * 2_000_000])

    def save_column(column):
        options = {"compression": "zstd", "store_schema": False, "dictionary_pagesize_limit": 2**24}
        pyarrow.parquet.write_table(pyarrow.table({"prompt": column}), path := tmp_path / "a.parquet", **options)
        assert path.stat().st_size < 5000
        return path

    before, rows = pyarrow.total_allocated_bytes(), tables.read_rows(save_column(make_repeated_column(400)))
    next(rows)
    assert pyarrow.total_allocated_bytes() - before < 32 * base.MIB
    assert len(formats.read(tmp_path / "a.parquet").sample) < 10
    with pytest.raises(Refused, match="unpacks to more than the limit"):
        formats.read(save_column(make_repeated_column(2000)))
    for values in make_repeated_column(400), pyarrow.nulls(2_500_000, "int8"):
        with pytest.raises(Refused, match="200 times its size"):
            read(save_column(pyarrow.ListArray.from_arrays([0, len(values)], values)))


def test_a_stray_cell_far_away_is_refused_before_the_sheet_is_loaded(tmp_path):
    book = openpyxl.Workbook()
    book.active["A1"], book.active["Z500000"] = "prompt", "stray"
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(Refused, match="10,000,000 cells"):
        read(tmp_path / "a.xlsx")


TEXT = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0"), max_size=20)
VALUE = st.recursive(st.none() | st.booleans() | st.integers() | TEXT, st.lists, max_leaves=5)


@given(
    st.lists(st.fixed_dictionaries({"a": VALUE, "b": VALUE}), min_size=1, max_size=4), st.integers(1, 50), st.booleans()
)
def test_an_array_reads_the_same_wherever_its_chunks_end(tmp_path_factory, rows, chunk, escaped):
    path = write(tmp_path_factory.getbasetemp() / "chunks.json", json.dumps(rows, indent=1, ensure_ascii=escaped))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(base, "MIB", chunk)
        assert list(tables.read_rows(path)) == list(enumerate(rows, 1))
