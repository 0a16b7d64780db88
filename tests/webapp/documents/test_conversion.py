import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inference.errors import Refused
from tests.support.documents import make_docx, make_pdf, make_zip
from webapp.documents import limits
from webapp.documents.conversion.converter import Converter
from webapp.documents.conversion.splitting import split_markdown

HTML = """<html><head><meta charset="windows-1252"><title>Returns</title><style>p {color: red}</style></head><body>
<nav>Home | Shop</nav><script>track()</script><h2>Café orders</h2><p>Use form_A &amp; wait.<img alt="A form" src=x>
<table><tr><td>Zone</td><td>Days</td></tr><tr><td>EU</td><td>3</td></tr></table></body></html>"""


@pytest.fixture(scope="module")
def converter():
    with Converter() as running:
        yield running


@pytest.mark.parametrize(
    ("path", "data", "expected"),
    [
        (
            "a.MD",
            b"\xef\xbb\xbf# A\r\nOne\r\n## B\r\nTwo\r\n# C\r\nThree",
            [("A", "One"), ("A > B", "Two"), ("C", "Three")],
        ),
        ("a.md", b"---\ntitle: 'Fees'\ndraft: no\n---\nNone.", [("Fees", "None.")]),
        ("a.md", b"# A\n```\n# a comment\n```", [("A", "```\n# a comment\n```")]),
        ("a.txt", b"Plain text.", [("", "Plain text.")]),
        ("a.pdf", make_pdf("First page", "", "# 3 is last"), [("Page 1", "First page"), ("Page 3", "\\# 3 is last")]),
        ("a.docx", make_docx(("Heading1", "Fees"), ("Normal", "Ten € or less.")), [("Fees", "Ten € or less.")]),
        (
            "a.html",
            HTML.encode("cp1252"),
            [("Returns > Café orders", "Use form_A & wait.A form\n\n| Zone | Days |\n| --- | --- |\n| EU | 3 |")],
        ),
    ],
    ids=["markdown", "front matter", "code", "text", "pdf", "docx", "html"],
)
def test_each_format_is_split_along_its_headings(converter, path, data, expected):
    assert converter.convert(path, data) == expected


@pytest.mark.parametrize(
    ("path", "data", "reason"),
    [
        ("a.pdf", make_pdf("", ""), "probably scanned"),
        ("a.pdf", make_pdf("Secret", encrypted=True), "encrypted"),
        ("a.pdf", b"%PDF-1.4 and nothing else", "damaged"),
        ("a.pdf", make_pdf(*["x"] * (limits.MAX_PDF_PAGES + 1)), "2,001 pages"),
        ("a.docx", b"\xd0\xcf\x11\xe0 container", "encrypted"),
        ("a.docx", make_zip({"other.xml": "<a/>"}), "damaged"),
        ("a.txt", "café".encode("utf-16"), "UTF-8"),
        ("a.html", b"<script>only()</script>", "no text"),
        ("a.png", b"pixels", "not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_file_is_refused_with_its_reason(converter, path, data, reason):
    with pytest.raises(Refused, match=reason):
        converter.convert(path, data)
    assert converter.convert("a.txt", b"Still works.")


def test_a_crash_of_the_process_costs_one_file(converter):
    converter.convert("a.txt", b"Start it.")
    process = converter._process
    process.kill()
    process.wait()
    with pytest.raises(Refused, match="crashed the converter"):
        converter.convert("a.txt", b"Lost.")
    assert converter.convert("a.txt", b"Next.") == [("", "Next.")]


@pytest.mark.skipif(sys.platform != "linux", reason="the limits use Linux's system calls")
@pytest.mark.parametrize(
    ("statement", "error"), [("import socket; socket.socket()", "PermissionError"), ("bytes(2**31)", "MemoryError")]
)
def test_the_conversion_process_has_no_sockets_and_bounded_memory(statement, error):
    script = f"from webapp.documents.conversion.child import confine_process; confine_process(); {statement}"
    assert error in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr


FRAGMENTS = ["# ", "## ", "\n", "\n\n", "```", "---", "- ", "word ", "A sentence. " * 60, "语" * 900]


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=30).map("".join))
def test_passages_are_bounded_and_lose_no_text(markdown):
    chunks = split_markdown(markdown)
    assert all(0 < len(chunk.text) <= limits.MAX_PASSAGE_CHARACTERS for chunk in chunks)
    assert sum(chunk.text.count("语") for chunk in chunks) == markdown.count("语")
    assert any("word" in chunk.heading + chunk.text for chunk in chunks) == ("word" in markdown)
