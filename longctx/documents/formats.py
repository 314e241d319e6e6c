"""From a PDF, a web page or a text file to its text."""

import logging
import re
import warnings
from contextlib import closing
from pathlib import Path

from longctx.documents.document import Document
from longctx.errors import DataError
from longctx.files.text import open_bytes, read_text, uncompressed_name

log = logging.getLogger(__name__)

_MAX_MARKUP_BYTES = 2**25  # a page's tree takes some thirty times its size
_HTML_SUFFIXES = (".html", ".htm", ".xhtml")
_HTML_START = re.compile(rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html)[\s>]")
_NOT_SHOWN = "script, style, svg, template, noscript, [hidden]"
_EXPORT_FIRST = (".doc", ".docx", ".epub", ".odt", ".ppt", ".pptx", ".xls", ".xlsx")


def read_document(path: Path, name: str, limit: int) -> Document:
    """Reading may stop once there are more than `limit` characters."""
    suffix, head = Path(uncompressed_name(path)).suffix.lower(), b""
    if path.is_file():  # a pipe can be read only once
        with open_bytes(path) as file:
            head = file.read(256)
    if path.suffix.lower() == ".pdf" or re.match(rb"%PDF-\d", head):
        return Document(name, _read_pdf(path, limit), is_paged=True)
    if suffix in _HTML_SUFFIXES or (not suffix and _HTML_START.match(head)):
        return Document(name, [_read_html(path)])
    if suffix in _EXPORT_FIRST:
        raise DataError(f"{path} is a {suffix} file, which longctx does not read. Export it as PDF or text.")
    return Document(name, [read_text(path, limit + 1)], has_lines=True)


def is_pdf(path: Path) -> bool:
    return path.suffix.lower() == ".pdf"


def _read_pdf(path: Path, limit: int) -> list[str]:
    import pypdfium2 as pdfium

    pages = list[str]()
    try:
        with open_bytes(path) as file, closing(pdfium.PdfDocument(file if file.seekable() else file.read())) as pdf:
            for page in pdf:
                with closing(page):
                    text = page.get_textpage().get_text_range()
                # PDFium joins a word that a line's end has split, and marks the place.
                pages.append(text.replace("\r\n", "\n").replace("\ufffe", "").replace("\0", ""))
                if (limit := limit - len(pages[-1])) < 0:
                    break
    except pdfium.PdfiumError as error:
        if error.err_code in (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY):
            raise DataError(f"{path} is an encrypted PDF. Open it, and save a copy without the password.") from error
        raise DataError(f"{path} is a damaged PDF, or no PDF at all. Fetch or export it again.") from error
    if (blank := sum(not page.strip() for page in pages)) == len(pages):
        raise DataError(f"{path} is a PDF with no text, as a scan is. Run it through OCR first, such as ocrmypdf.")
    if blank:
        log.warning("%s has no text on %d of its %d pages. If they are scans, they need OCR.", path, blank, len(pages))
    return pages


def _read_html(path: Path) -> str:
    """Headings, lists, tables and code keep their shape, as Markdown. Addresses and pictures would only cost tokens."""
    from bs4 import BeautifulSoup, UnicodeDammit
    from bs4.dammit import EncodingDetector
    from markdownify import MarkdownConverter

    with open_bytes(path) as file:
        markup = file.read(_MAX_MARKUP_BYTES + 1)
    if len(markup) > _MAX_MARKUP_BYTES:
        raise DataError(f"{path} has over {_MAX_MARKUP_BYTES:,} bytes of HTML. Save the page as text.")
    with warnings.catch_warnings(action="ignore"):  # they advise a programmer on the choice of parser
        declared = EncodingDetector.find_declared_encoding(markup, is_html=True)
        encodings = [declared or "utf-8", "windows-1252"]  # a browser's, where a detector would guess
        page = BeautifulSoup(UnicodeDammit(markup, user_encodings=encodings).unicode_markup or "", "lxml")
    for element in page.select(_NOT_SHOWN):
        element.extract()
    converter = MarkdownConverter(
        strip=["a", "img"],
        heading_style="atx",
        escape_asterisks=False,
        escape_underscores=False,
        table_infer_header=True,
    )
    try:
        text = converter.convert_soup(page)
    except RecursionError:  # tags that are never closed nest without end
        text = page.get_text("\n", strip=True)
    return re.sub(r"\n\s*\n", "\n\n", text)
