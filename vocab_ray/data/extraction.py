"""Extracting the text of Word and PDF documents."""

import html
import io
import re
from contextlib import closing

from vocab_ray.data.sources import SourceFile
from vocab_ray.progress import log_progress

# In mammoth's HTML: a footnote's link back to its reference, and the ends of lines.
_BACKLINK = re.compile(r' <a href="#(foot|end)note-ref-[^>]*>↑</a>')
_LINE_END = re.compile(r"<br />|</p>")


def extract_text(file: SourceFile) -> str:
    """Return the text of a .docx or .pdf file, and log its name if all or some of its pages are images."""
    with file.open() as stream:
        content = stream.read()  # both formats need random access, which is slow in an archive or object store
    text, scanned_page_count = _extract_pdf_text(content) if file.suffix == ".pdf" else (_extract_word_text(content), 0)
    if not text.strip():
        log_progress(f"{file.name} has no text, so it is not used; if it is a scan, run OCR on it first")
    elif scanned_page_count:
        log_progress(f"{file.name} has {scanned_page_count:,} scanned pages without text; run OCR to use them too")
    return text


def _extract_word_text(content: bytes) -> str:
    import mammoth

    # `extract_raw_text` omits footnotes, and joins the words around a line break. Without styles, all blocks are <p>.
    markup = mammoth.convert_to_html(
        io.BytesIO(content),
        include_default_style_map=False,
        include_embedded_style_map=False,
        ignore_empty_paragraphs=False,
        convert_image=lambda _: [],
    ).value
    return html.unescape(re.sub("<[^>]*>", "", _LINE_END.sub("\n", _BACKLINK.sub("", markup))))


def _extract_pdf_text(content: bytes) -> tuple[str, int]:
    """Return the text, and the number of pages that have an image and no text."""
    import pypdfium2

    pages, scanned_page_count = [], 0
    with closing(pypdfium2.PdfDocument(content)) as document:
        for page in document:
            with closing(page):
                if (text := page.get_textpage().get_text_bounded()).strip():
                    pages.append(text)
                else:
                    scanned_page_count += any(page.get_objects([pypdfium2.raw.FPDF_PAGEOBJ_IMAGE]))
    # PDFium joins a word that is hyphenated at a line end, with U+0002 for the hyphen.
    return "\n".join(pages).replace("\r\n", "\n").replace("\x02", "").replace("\0", ""), scanned_page_count
