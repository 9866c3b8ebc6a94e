"""Turns a file into pages. This runs in a child process. A JobError gives a cause, then a cure."""

import io
import math
import re

import pypdfium2 as pdfium
import pypdfium2.raw as constants
import webencodings

from coordinator.documents import Page
from tutti_proto.ipc import JobError

MAX_PAGES = 2000
MAX_SCAN_PIXELS = 250_000_000
_RENDERED_PIXELS, _RENDERED_SIDE = 2_000_000, 8192  # A4 at 144 dpi; a side of a long receipt
# Scanners and their apps stamp a date, a number or their name on a page, as text.
_STAMP_CHARACTERS = 100
_SPLIT = "Split it."


def read_text(data: bytes, charset: str) -> list[Page]:
    """A byte order mark wins over `charset`. No encoding is guessed, as a wrong guess is silent."""
    try:
        text, _ = webencodings.decode(data, charset, errors="strict")
    except LookupError:
        raise JobError(f"its charset {charset!r:.40} is unknown. Save it as UTF-8.") from None
    except UnicodeDecodeError as error:
        raise _not_text(charset, data, error.start) from None
    # Fixed-width exports pad with NULs. Among other control characters, they mean binary data.
    if "\0" in text and re.search("[\x01-\x06]", text):
        raise _not_text(charset, data, data.index(0))
    return [Page(_with_newlines(text.replace("\0", "")))]


def _not_text(charset: str, data: bytes, place: int) -> JobError:
    line = data.count(b"\n", 0, place) + 1
    return JobError(
        f"it is not a PDF, an image or {charset.upper()} text (see byte {place}, in line {line}). "
        "Save it as a PDF or as UTF-8 text, or name its charset in its media type."
    )


def read_pdf(data: bytes, max_scans: int) -> list[Page]:
    try:
        with pdfium.PdfDocument(data) as pdf:
            return _pages(pdf, max_scans)
    except pdfium.PdfiumError as error:
        if error.err_code in (constants.FPDF_ERR_PASSWORD, constants.FPDF_ERR_SECURITY):
            raise JobError("it is encrypted. Send a copy that opens without a password.") from None
        raise JobError("it is damaged, or not a PDF. Export it again.") from None


def _pages(pdf: pdfium.PdfDocument, max_scans: int) -> list[Page]:
    if len(pdf) > MAX_PAGES:
        raise JobError(f"it has {len(pdf):,} pages > {MAX_PAGES:,} maximum. {_SPLIT}")
    pdf.init_forms()
    pages = [_page(pdf, index) for index in range(len(pdf))]
    scans = [index for index, page in enumerate(pages) if page.scanned] if max_scans else []
    if len(scans) > max_scans:
        raise JobError(f"it has {len(scans):,} scanned pages > {max_scans} maximum. {_SPLIT}")
    for index in scans:
        pages[index].image = _render(pdf[index])
    return pages


def _page(pdf: pdfium.PdfDocument, index: int) -> Page:
    page = pdf[index]
    if pdf.formenv:  # what was typed into a form is page text only after this, and a reload
        page.flatten()
        page.close()
        page = pdf[index]
    # PDFium joins a word that was broken at the end of a line, and marks the place.
    text = _with_newlines(page.get_textpage().get_text_bounded()).replace("\x02", "-\n").strip()
    scanned = _is_scan(page, text)
    page.close()
    return Page(text, scanned)


def _is_scan(page: pdfium.PdfPage, text: str) -> bool:
    if not text:  # text that was saved as outlines counts too
        drawn = (constants.FPDF_PAGEOBJ_IMAGE, constants.FPDF_PAGEOBJ_PATH)
        return any(True for _ in page.get_objects(drawn))
    if len(text) > _STAMP_CHARACTERS:
        return False
    boxes = [image.get_bounds() for image in _images(page)]
    covered = sum((right - left) * (top - bottom) for left, bottom, right, top in boxes)
    return bool(covered > math.prod(page.get_size()) / 2)


def _images(page: pdfium.PdfPage) -> list[pdfium.PdfImage]:
    return list(page.get_objects([constants.FPDF_PAGEOBJ_IMAGE]))


def _render(page: pdfium.PdfPage) -> bytes:
    for image in _images(page):
        if (pixels := math.prod(image.get_px_size())) > MAX_SCAN_PIXELS:
            problem = f"it has a scan of {pixels:,} pixels > {MAX_SCAN_PIXELS:,} maximum"
            raise JobError(f"{problem}. Scan it at a lower resolution.")
    size, file = page.get_size(), io.BytesIO()
    scale = min(math.sqrt(_RENDERED_PIXELS / math.prod(size)), _RENDERED_SIDE / max(size))
    page.render(scale).to_pil().convert("RGB").save(file, "JPEG", quality=85)
    page.close()
    return file.getvalue()


def _with_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
