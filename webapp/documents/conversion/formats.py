"""One converter to Markdown for each file format. Each imports its library on first use."""

import io
import zipfile
from collections.abc import Callable
from pathlib import PurePosixPath

from inference.errors import Refused
from inference.textfiles import decode_text
from webapp.documents import limits

OLE_SIGNATURE = b"\xd0\xcf\x11\xe0"  # of a .doc file, and of the container of an encrypted .docx file
NON_CONTENT_ELEMENTS = "head, script, style, template, noscript, svg, nav, iframe, [hidden]"


def convert_text(data: bytes) -> str:
    return decode_text(data, "The file")


def convert_html(data: bytes | str) -> str:
    from bs4 import BeautifulSoup
    from markdownify import MarkdownConverter

    page = BeautifulSoup(data, "html.parser")
    title = page.title.get_text(" ", strip=True) if page.title else ""
    for element in page.select(NON_CONTENT_ELEMENTS):
        element.decompose()
    for image in page.select("img"):
        image.replace_with(str(image.get("alt", "")))
    content = page.main or page
    converter = MarkdownConverter(
        heading_style="atx", bullets="-", escape_asterisks=False, escape_underscores=False, table_infer_header=True
    )
    markdown = converter.convert_soup(content)
    return f"# {title}\n\n{markdown}" if title and not content.h1 else markdown


def convert_docx(data: bytes) -> str:
    import mammoth

    if data.startswith(OLE_SIGNATURE):
        raise Refused("The file is encrypted, or in the old .doc format. Save it as .docx without a password.")
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        unpacked_bytes = sum(member.file_size for member in archive.infolist())
    if unpacked_bytes > limits.MAX_DOCX_UNPACKED_BYTES:
        limit = limits.MAX_DOCX_UNPACKED_BYTES >> 20
        raise Refused(f"The file unpacks to {unpacked_bytes >> 20:,} MB, and the limit is {limit:,} MB.")
    skip_image_data = mammoth.images.img_element(lambda image: {})
    result = mammoth.convert_to_html(
        io.BytesIO(data), convert_image=skip_image_data, style_map="p[style-name='Title'] => h1:fresh"
    )
    return convert_html(result.value)


def convert_pdf(data: bytes) -> str:
    """Return the text layer, under a heading for each page. A bookmark adds its title to the pages that it covers."""
    import pypdfium2

    try:
        document = pypdfium2.PdfDocument(data)
    except pypdfium2.PdfiumError as error:
        if error.err_code in (pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY):
            raise Refused("The PDF is encrypted. Save it without a password.") from None
        raise
    with document:
        if len(document) > limits.MAX_PDF_PAGES:
            raise Refused(f"The PDF has {len(document):,} pages, and the limit is {limits.MAX_PDF_PAGES:,}.")
        bookmarks = [(bookmark.get_dest(), bookmark.get_title()) for bookmark in document.get_toc(max_depth=2)]
        titles = {destination.get_index(): title for destination, title in bookmarks if destination}
        sections = []
        title = ""
        for index, page in enumerate(document):
            title = " ".join(titles.get(index, title).split())
            text = _clean_pdf_text(page.get_textpage().get_text_range())
            page.close()
            if text:
                heading = f"{title}, page {index + 1}" if title else f"Page {index + 1}"
                sections.append(f"# {heading}\n\n{text}")
    if not sections:
        raise Refused("The PDF has no text layer, so it is probably scanned. Run OCR on it first.")
    return "\n\n".join(sections)


def _clean_pdf_text(text: str) -> str:
    """Remove PDFium's marks for a hyphen at a line break, and keep a leading "#" from starting a heading."""
    text = text.replace("\r\n", "\n").replace("\ufffe", "").replace("\x02", "").strip()
    return f"\n{text}".replace("\n#", "\n\\#").lstrip()


CONVERTERS: dict[str, Callable[[bytes], str]] = {
    ".md": convert_text,
    ".markdown": convert_text,
    ".txt": convert_text,
    ".html": convert_html,
    ".htm": convert_html,
    ".pdf": convert_pdf,
    ".docx": convert_docx,
}


def get_suffix(path: str) -> str:
    return PurePosixPath(path).suffix.lower()


def check_file(path: str, size: int) -> None:
    """Refuse a file by its name and its size in bytes, before it is read."""
    if get_suffix(path) not in CONVERTERS:
        raise Refused("The file type is not supported. Use Markdown, text, HTML, PDF or DOCX.")
    if size > limits.MAX_FILE_BYTES:
        raise Refused(f"The file is larger than the limit of {limits.MAX_FILE_BYTES >> 20} MB.")
    if len(path) > limits.MAX_PATH_LENGTH:
        raise Refused(f"The file's path is longer than the limit of {limits.MAX_PATH_LENGTH} characters.")
