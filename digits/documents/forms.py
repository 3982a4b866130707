"""Templates, which name the fields of a form on one sample page, and aligning pages to them."""

from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from digits.config.parsing import parse_yaml
from digits.documents.geometry import WORKING_SIDE, StraightPage, extract_page_ink
from digits.documents.pages import list_page_names, load_page
from digits.errors import UserError, summarize_error
from digits.files import read_text

FEATURE_COUNT, MAX_MATCH_RATIO, MAX_MATCH_ERROR, MIN_INLIERS = 3000, 0.75, 4, 30
# This fraction of the sample's ink must be on a page, outside the fields: overall, and near each.
MIN_OVERLAP, OVERLAP_TOLERANCE, NEIGHBOURHOOD = 0.7, 9, 150
MIN_PRINTED_INK, MAX_STRAY_PIXELS = 50, 100


class FormField(BaseModel):
    model_config = ConfigDict(extra="forbid")

    box: tuple[float, float, float, float]  # Left, top, right and bottom, in the sample's pixels.
    format: str | None = None


class TemplateFile(BaseModel):
    model_config = ConfigDict(extra="forbid")

    page: str
    fields: dict[str, FormField] = Field(min_length=1)


class Features(NamedTuple):
    points: np.ndarray
    descriptors: np.ndarray


class Template:
    def __init__(self, path: Path) -> None:
        try:
            content = TemplateFile.model_validate(parse_yaml(read_text(path), str(path)))
        except ValidationError as error:
            detail = error.errors()[0]
            key = ".".join(map(str, detail["loc"])) or "the template"
            raise UserError(f"{path}: {key}: {detail['msg']}") from None
        self.fields, sample_path = content.fields, path.parent / content.page
        try:
            rgb, scale = load_page(next(list_page_names([sample_path])))
        except UserError as error:
            raise UserError(f"{path}: page: {sample_path}: {summarize_error(error)}") from None
        self.ink, factor = extract_page_ink(rgb), WORKING_SIDE / max(rgb.shape[:2]) / scale
        self.boxes = np.array([field.box for field in self.fields.values()]) * factor
        self._is_printed = self.ink > MIN_PRINTED_INK
        self._is_expected = _find_ink_nearby(self.ink)
        for name, (left, top, right, bottom) in zip(self.fields, self.boxes.tolist(), strict=True):
            if not (
                0 <= left < right - 4 < self.ink.shape[1] and 0 <= top < bottom - 4 < len(self.ink)
            ):
                raise UserError(f"{path}: {name}: box is not left, top, right, bottom on the page")
            self._is_printed[int(top) : int(bottom), int(left) : int(right)] = False
            self._is_expected[int(top) : int(bottom), int(left) : int(right)] = True
        self._features = _find_features(self.ink)
        if len(self._features.points) < MIN_INLIERS:
            raise UserError(f"{sample_path} has too little print to align other pages with")

    def align_form(self, rgb: np.ndarray) -> StraightPage:
        """Warp a page onto the sample. Raises UserError unless their print coincides."""
        ink, matrix = extract_page_ink(rgb), None
        points, descriptors = _find_features(ink)
        pairs = (
            cv2.BFMatcher().knnMatch(self._features.descriptors, descriptors, 2)
            if len(points) > 1
            else []
        )
        matches = [
            best for best, second in pairs if best.distance < MAX_MATCH_RATIO * second.distance
        ]
        if len(matches) >= MIN_INLIERS:
            own, other = (
                self._features.points[[m.queryIdx for m in matches]],
                points[[m.trainIdx for m in matches]],
            )
            matrix, _ = cv2.findHomography(own, other, cv2.USAC_MAGSAC, MAX_MATCH_ERROR)
        if matrix is None:
            raise UserError("it does not align with the template's page")
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        aligned = cv2.warpPerspective(ink, matrix, self.ink.shape[::-1], flags=flags)
        covered = cv2.warpPerspective(np.ones_like(ink), matrix, self.ink.shape[::-1], flags=flags)
        self._check_overlap(aligned, covered)
        scale = max(rgb.shape[:2]) / WORKING_SIDE
        return StraightPage(aligned, np.diag([scale, scale, 1]) @ matrix)

    def has_stray_ink(self, aligned: np.ndarray, index: int) -> bool:
        """Whether a page has ink near a field that is neither in the sample nor in any field."""
        left, top, right, bottom = self.boxes[index].astype(int)
        margin = bottom - top
        window = np.s_[
            max(0, top - margin) : bottom + margin, max(0, left - margin) : right + margin
        ]
        is_new = (aligned[window] > MIN_PRINTED_INK) & ~self._is_expected[window]
        return bool(is_new.sum() > MAX_STRAY_PIXELS)

    def _check_overlap(self, aligned: np.ndarray, covered: np.ndarray) -> None:
        is_near_ink = _find_ink_nearby(aligned)
        if is_near_ink[self._is_printed].mean() < MIN_OVERLAP:
            raise UserError("it does not align with the template's page")
        for name, (left, top, right, bottom) in zip(
            self.fields, self.boxes.astype(int), strict=True
        ):
            window = np.s_[
                max(0, top - NEIGHBOURHOOD) : bottom + NEIGHBOURHOOD,
                max(0, left - NEIGHBOURHOOD) : right + NEIGHBOURHOOD,
            ]
            is_present = is_near_ink[window][self._is_printed[window]]
            if (
                is_present.sum() < MIN_OVERLAP * len(is_present)
                or not covered[top:bottom, left:right].all()
            ):
                raise UserError(f"it does not align with the template's page around {name}")


def _find_ink_nearby(ink: np.ndarray) -> np.ndarray:
    return cv2.dilate(ink, np.ones((OVERLAP_TOLERANCE,) * 2, np.uint8)) > MIN_PRINTED_INK / 2


def _find_features(ink: np.ndarray) -> Features:
    half = cv2.resize(ink, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    keypoints, descriptors = cv2.SIFT_create(FEATURE_COUNT).detectAndCompute(half, None)
    return Features(2 * np.array([each.pt for each in keypoints], np.float32) + 0.5, descriptors)
