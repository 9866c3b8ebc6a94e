"""PDFs and text files, as the child process reads them."""

import asyncio
import codecs
import io

import pytest
from PIL import Image

from coordinator import documents
from coordinator.documents import Page
from coordinator.documents.reader import MAX_PAGES, read_pdf, read_text
from tests.support.attachments import LOGO, SCAN, locked_pdf, pdf, typed
from tutti_proto.ipc import JobError

TEXT = "Café €5\nNaïve\n"


@pytest.mark.parametrize(
    ("data", "charset"),
    [
        (TEXT.encode(), "utf-8"),
        (TEXT.encode("utf-8-sig"), "utf-8"),
        (TEXT.encode("utf-16"), "utf-8"),
        (codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"), "utf-8"),
        (TEXT.replace("\n", "\r\n").encode(), "UTF8"),
        (TEXT.replace("\n", "\r").encode(), "utf-8"),
        (TEXT.replace("\n", "\0\0\n").encode(), "utf-8"),
        (TEXT.encode("cp1252"), "iso-8859-1"),
    ],
)
def test_text_as_editors_save_it(data, charset):
    assert read_text(data, charset) == [Page(TEXT)]


@pytest.mark.parametrize(
    ("data", "charset", "words"),
    [
        (b"Tea\nCaf\xe9", "utf-8", r"UTF-8 text \(see byte 7, in line 2\).*name its charset"),
        (b"PK\3\4\x14\0", "utf-8", "not a PDF, an image or UTF-8 text"),
        (b"Tea", "klingon", "charset 'klingon' is unknown"),
    ],
)
def test_other_bytes_are_not_guessed_at(data, charset, words):
    with pytest.raises(JobError, match=words):
        read_text(data, charset)


def test_which_pages_are_scans():
    recognized = "Words that a scanner has recognized."
    pages = {
        typed("Café", "well-", "known"): ("Café\nwell-\nknown", False),
        SCAN: ("", True),
        SCAN + typed("Scanned on Monday"): ("Scanned on Monday", True),
        SCAN + typed(*[recognized] * 4): ("\n".join([recognized] * 4), False),
        LOGO + typed("Title"): ("Title", False),
        "72 72 100 100 re f": ("", True),
        "": ("", False),
    }
    assert read_pdf(pdf(*pages), 0) == [Page(*each) for each in pages.values()]
    assert [bool(page.image) for page in read_pdf(pdf(*pages), 3)] == [s for _, s in pages.values()]


def test_a_scan_is_drawn_upright():
    [page] = read_pdf(pdf(SCAN, page="/Rotate 90"), 1)
    image = Image.open(io.BytesIO(page.image))
    assert image.size == pytest.approx((1609, 1243), abs=2)
    assert image.getpixel((800, 600)) == pytest.approx((255, 0, 0), abs=3)


def test_what_was_typed_into_a_form_is_read():
    field = "<</Subtype/Widget/FT/Tx/T(name)/V(Ingrid)/F 4/Rect[120 690 300 712]/DA(/F 12 Tf)>>"
    form = "/AcroForm<</Fields[5 0 R]/DR<</Font<</F 3 0 R>>>>>>"
    [page] = read_pdf(pdf(typed("Name:"), page="/Annots[5 0 R]", catalog=form, objects=[field]), 0)
    assert page.text.split() == ["Name:", "Ingrid"]


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (locked_pdf(), "it is encrypted"),
        (pdf(typed("Cut"))[:100], "it is damaged"),
        (pdf(*[""] * (MAX_PAGES + 1)), "2,001 pages > 2,000 maximum"),
        (pdf(SCAN, SCAN, SCAN), "3 scanned pages > 2 maximum"),
        (pdf(SCAN, scan_side=20_000), "400,000,000 pixels > 250,000,000 maximum"),
    ],
    ids=["encrypted", "cut", "pages", "scans", "pixels"],
)
def test_a_pdf_that_cannot_be_read(data, words):
    with pytest.raises(JobError, match=words):
        read_pdf(data, 2)


def test_a_file_is_read_once_for_each_salt(monkeypatch):
    calls, call = [], documents._POOL.call_async
    monkeypatch.setattr(
        documents._POOL, "call_async", lambda *a, **k: calls.append(a) or call(*a, **k)
    )
    for salt in "aab":
        assert asyncio.run(documents.read_pdf(pdf(typed("Once")), 0, salt)) == [Page("Once")]
    assert len(calls) == 2


def test_a_reader_that_runs_too_long_is_killed_and_costs_only_its_file(monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(documents._POOL, "_cpu_seconds", 0.001)
        with pytest.raises(JobError, match="it ran for more than"):
            asyncio.run(documents.read_pdf(pdf(*[SCAN] * 50), 50, ""))
    assert asyncio.run(documents.read_text(b"Next", "utf-8", "")) == "Next"
