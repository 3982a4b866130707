"""The doubtful cells of some pages, each shown within its page."""

import cv2
import numpy as np
from PIL import Image

from digits.documents.corrections import COLUMNS, TEXT_COLUMN, Corrections, format_correction
from digits.documents.reading import DocumentReader, PageReading
from digits.documents.spreadsheets import Checker
from digits.inference.review_page import MAX_SHOWN, ReviewItem, ReviewPage, encode_image
from digits.terminal import escape_control_characters


def create_review_page(earlier: Corrections | None) -> ReviewPage:
    """The page saves the `earlier` corrections too, as its file replaces theirs."""
    return ReviewPage(
        COLUMNS, TEXT_COLUMN, "corrections.csv", earlier.list_rows() if earlier else []
    )


def add_doubtful_cells(
    review: ReviewPage, page: PageReading, reader: DocumentReader, check: Checker
) -> None:
    flagged = [
        (c, box, reason)
        for c, box in zip(page.cells, page.straight_boxes, strict=False)
        if (reason := check(c))
    ]
    if not flagged or page.straight is None or len(review.items) >= MAX_SHOWN:
        return
    size, flags = page.straight.ink.shape[::-1], cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    upright = cv2.warpPerspective(page.rgb, page.straight.to_original, size, flags=flags)
    review.images.append(encode_image(Image.fromarray(upright)))
    for cell, box, reason in flagged[: MAX_SHOWN - len(review.items)]:
        position = cell.field or f"table {cell.table}, row {cell.row}, column {cell.column}"
        item = ReviewItem(
            cells=format_correction(cell),
            title=escape_control_characters(f"{cell.input}, page {cell.page}, {position}"),
            text=cell.text,
            confidence=cell.confidence,
            reason=reason,
            pattern=reader.get_format(cell.column),
            image=len(review.images) - 1,
            box=np.rint(box).tolist(),
        )
        review.items.append(item)
