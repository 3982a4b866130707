"""Removal of the background around a sheet of paper in a photo."""

import cv2
import numpy as np

ANALYSIS_SIDE = 160  # Approximate size in pixels at which the sheet is detected.
MIN_SIDE = 200  # A smaller image is assumed to be a crop with no background.
MIN_CONTRAST = 40  # Of 255, between the sheet and the background.


def remove_background(rgb: np.ndarray) -> np.ndarray:
    """If a light sheet lies on a darker background, inpaint that with the sheet's colour."""
    if min(rgb.shape[:2]) < MIN_SIDE:
        return rgb
    stride = max(rgb.shape) // ANALYSIS_SIDE
    thumbnail = np.ascontiguousarray(rgb[::stride, ::stride])
    grey = cv2.medianBlur(cv2.cvtColor(thumbnail, cv2.COLOR_RGB2GRAY), 3)
    _, light = cv2.threshold(grey, 0, 1, cv2.THRESH_OTSU)
    contours, _ = cv2.findContours(light, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    if not contours:
        return rgb
    hull = cv2.convexHull(max(contours, key=cv2.contourArea))
    sheet = cv2.fillConvexPoly(np.zeros_like(light), hull, [1])
    border_count = sum(border.any() for border in (sheet[0], sheet[-1], sheet[:, 0], sheet[:, -1]))
    # The lit region beside a shadow touches several borders. A light stroke is thin or hollow.
    is_thick = min(cv2.minAreaRect(hull)[1]) > 0.15 * min(grey.shape)
    if border_count > 1 or not is_thick or light[sheet > 0].mean() < 0.85:
        return rgb
    kernel = np.ones((5, 5), np.uint8)
    inner, outer = cv2.erode(sheet, kernel), cv2.dilate(sheet, kernel)
    inside = grey[inner > cv2.erode(inner, kernel)]
    outside = grey[cv2.dilate(outer, kernel) > outer]
    if not (inside.size and outside.size) or np.median(inside) - np.median(outside) < MIN_CONTRAST:
        return rgb  # An illumination gradient has no sharp edge.
    # Inpaint from the nearest paper, so that the illumination stays continuous.
    paper = cv2.inpaint(cv2.dilate(thumbnail, kernel), 1 - inner, 3, cv2.INPAINT_NS)
    size = rgb.shape[1::-1]
    is_sheet = cv2.resize(inner, size, interpolation=cv2.INTER_NEAREST)
    inpainted = cv2.copyTo(rgb, is_sheet, cv2.resize(paper, size))
    # A light region that contains no ink is itself the writing.
    grey = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)[is_sheet > 0]
    return inpainted if np.median(grey) - grey.min() > MIN_CONTRAST else rgb
