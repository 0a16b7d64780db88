"""Small PDF, DOCX and ZIP files, written by hand so that the tests need no library that writes them."""

import io
import zipfile
from html import escape

HELP_ARTICLES = {
    "refunds.md": "# Refunds\n\nWe refund a damaged kettle within 30 days of delivery. Send a photo of the damage "
    "to support.\n\n## Abroad\n\nParcels from Norway need a customs form. The carrier collects them on Mondays.\n",
    "account/password.md": "# Passwords\n\nReset a forgotten password from the sign-in page. The link in the e-mail "
    "expires after two hours, and works only once.\n",
    "descaling.txt": "Descale the boiler every month with citric acid. Never use vinegar, which harms the rubber seals "
    "of the lid and the spout.\n",
}


def write_articles(directory, articles=HELP_ARTICLES):
    for name, content in articles.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return directory


def make_zip(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def make_pdf(*page_texts, encrypted=False):
    """A page whose text is empty has no text layer, like a scan."""
    kids = " ".join(f"{4 + 2 * index} 0 R" for index in range(len(page_texts)))
    objects = [
        "<</Type/Catalog/Pages 2 0 R>>",
        f"<</Type/Pages/Kids[{kids}]/Count {len(page_texts)}>>",
        "<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>",
    ]
    for text in page_texts:
        content = f"BT /F1 12 Tf 50 700 Td ({text}) Tj ET" if text else "0 0 100 100 re f"
        page = f"/Parent 2 0 R/MediaBox[0 0 612 792]/Resources<</Font<</F1 3 0 R>>>>/Contents {len(objects) + 2} 0 R"
        objects += [f"<</Type/Page{page}>>", f"<</Length {len(content)}>>\nstream\n{content}\nendstream"]
    encryption = f"/Encrypt<</Filter/Standard/V 1/R 2/P -4/O<{'ab' * 32}>/U<{'cd' * 32}>>>/ID[<01><01>]"
    body, offsets = "%PDF-1.4\n", []
    for number, source in enumerate(objects, 1):
        offsets.append(len(body))
        body += f"{number} 0 obj\n{source}\nendobj\n"
    entries = "".join(f"{offset:010} 00000 n \n" for offset in offsets)
    trailer = f"<</Root 1 0 R/Size {len(objects) + 1}{encryption if encrypted else ''}>>"
    cross_references = f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n{entries}"
    return f"{body}{cross_references}trailer\n{trailer}\nstartxref\n{len(body)}\n%%EOF".encode()


def make_docx(*paragraphs):
    """Each paragraph is (style, text), with a style such as "Heading1" or "Normal"."""
    body = "".join(
        f'<w:p><w:pPr><w:pStyle w:val="{style}"/></w:pPr><w:r><w:t>{escape(text)}</w:t></w:r></w:p>'
        for style, text in paragraphs
    )
    namespace = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"
    return make_zip({"word/document.xml": f'<w:document xmlns:w="{namespace}"><w:body>{body}</w:body></w:document>'})
