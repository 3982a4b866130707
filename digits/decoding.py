"""CTC decoding: from logits to text and its probability. This module does not import torch."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

UNKNOWN = "?"  # Ink that matches no other symbol.
GAP = " "
# Greedy decoding drops a symbol whose probability is spread over two frames. A second candidate
# is decoded with the blank's probability scaled down, and the more probable text is returned.
BLANK_FACTORS = (1, 0.3)
MAX_BLANK_FRAMES = 22  # Between two symbols of one number.


class Symbol(NamedTuple):
    label: int  # The class index.
    position: float  # The horizontal position in the line, from 0 to 1.
    probabilities: np.ndarray  # Of every class, in the frame where `label` is most probable.


class DecodedText(NamedTuple):
    text: str
    confidence: float
    symbols: list[Symbol]


def format_symbol(symbol: str) -> str:
    """Return a printable name for `symbol`, since the blank and the gap are invisible."""
    return {"": "none", GAP: "gap"}.get(symbol, symbol)


def decode(logits: Sequence[np.ndarray], classes: Sequence[str]) -> list[DecodedText]:
    """Each line's logits are T x C or, from an ensemble, members x T x C. Class 0 is the blank.

    Members emit a symbol in different frames, so probabilities are averaged per text, not frame.
    """
    results: dict[int, DecodedText] = {}
    gap_index = classes.index(GAP) if GAP in classes else -1
    for lines, probabilities in _group_by_shape(logits):
        candidate_rows: list[int] = []
        candidates: list[tuple[tuple[int, ...], list[Symbol]]] = []
        if gap_index > 0 and probabilities.shape[2] > MAX_BLANK_FRAMES:
            _insert_gaps(probabilities, gap_index)
        for row, members in enumerate(probabilities):
            greedy = _find_candidates(members, gap_index)
            unique = {tuple(symbol.label for symbol in symbols): symbols for symbols in greedy}
            candidate_rows += [row] * len(unique)
            candidates += unique.items()
        candidate_labels = [labels for labels, _ in candidates]
        likelihoods = _run_ctc_forward(probabilities[candidate_rows], candidate_labels)
        for n in np.argsort(likelihoods, kind="stable"):  # The most probable is written last.
            labels, symbols = candidates[n]
            text = "".join(classes[index] for index in labels)
            confidence = 0.0 if UNKNOWN in text else min(float(likelihoods[n]), 1.0)
            results[lines[candidate_rows[n]]] = DecodedText(text, confidence, symbols)
    return [results[line] for line in range(len(logits))]


def compute_likelihoods(
    logits: Sequence[np.ndarray], labels: Sequence[Sequence[int]]
) -> np.ndarray:
    """Return the probability of each line's label, summed over all its alignments."""
    likelihoods = np.zeros(len(logits))
    for lines, probabilities in _group_by_shape(logits):
        likelihoods[lines] = _run_ctc_forward(probabilities, [labels[line] for line in lines])
    return likelihoods


def _group_by_shape(logits: Sequence[np.ndarray]) -> list[tuple[list[int], np.ndarray]]:
    """Return the line indices for each shape, and their probabilities as N x members x T x C."""
    groups: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for line, each in enumerate(logits):
        groups[each.shape].append(line)
    batches = []
    for shape, lines in groups.items():
        values = np.stack([logits[line] for line in lines]).reshape(len(lines), -1, *shape[-2:])
        values = np.exp(values - values.max(3, keepdims=True), dtype=np.float64)
        batches.append((lines, values / values.sum(3, keepdims=True)))
    return batches


def _insert_gaps(probabilities: np.ndarray, gap_index: int) -> None:
    """Insert a gap, in place, in each run of blanks that exceeds the network's receptive field."""
    for frames in probabilities.reshape(-1, *probabilities.shape[2:]):
        symbol_frames = np.flatnonzero(frames[:, 0] < 0.5)
        for index in np.flatnonzero(np.diff(symbol_frames) > MAX_BLANK_FRAMES):
            start, end = symbol_frames[index : index + 2]
            if gap_index not in (frames[start].argmax(), frames[end].argmax()):
                frames[start + 1 : end, 0] += frames[start + 1 : end, gap_index]
                frames[start + 1 : end, gap_index] = 0
                middle = frames[(start + end) // 2]
                middle[0], middle[gap_index] = 0, middle[0]


def _find_candidates(members: np.ndarray, gap_index: int) -> list[list[Symbol]]:
    """Decode each member greedily, once for each of `BLANK_FACTORS`."""
    candidates = []
    for frames in members:
        indices, maxima = (1 + frames[:, 1:].argmax(1)).tolist(), frames[:, 1:].max(1).tolist()
        blanks = frames[:, 0].tolist()
        for factor in BLANK_FACTORS:
            peak_frames: list[int] = []  # The most probable frame of each run of one symbol.
            previous = 0
            for frame, (index, probability) in enumerate(zip(indices, maxima, strict=True)):
                if not probability > factor * blanks[frame]:
                    previous = 0
                    continue
                is_redundant_gap = index == gap_index and (
                    not peak_frames or indices[peak_frames[-1]] == gap_index
                )
                if not is_redundant_gap and index != previous:
                    peak_frames.append(frame)
                elif not is_redundant_gap and probability > maxima[peak_frames[-1]]:
                    peak_frames[-1] = frame
                previous = index
            if peak_frames and indices[peak_frames[-1]] == gap_index:
                peak_frames.pop()
            symbols = [Symbol(indices[n], (n + 0.5) / len(frames), frames[n]) for n in peak_frames]
            candidates.append(symbols)
    return candidates


def _run_ctc_forward(probabilities: np.ndarray, labels: Sequence[Sequence[int]]) -> np.ndarray:
    """Return the likelihood of each label, averaged over the ensemble's members."""
    lengths = np.array(list(map(len, labels)))
    states = np.zeros((len(labels), 2 * lengths.max() + 1), np.int64)  # Blank, symbol, blank...
    for row, label in zip(states, labels, strict=True):
        row[1 : 2 * len(label) : 2] = label
    can_skip = (states[:, 2:] != states[:, :-2])[:, None]
    rows, members = np.arange(len(labels)), np.arange(probabilities.shape[1])
    alpha = np.zeros((len(labels), len(members), states.shape[1]))
    alpha[..., 0] = 1
    for frame in probabilities.transpose(2, 0, 1, 3):
        incoming = alpha.copy()
        incoming[..., 1:] += alpha[..., :-1]
        incoming[..., 2:] += alpha[..., :-2] * can_skip
        alpha = incoming * frame[rows[:, None, None], members[:, None], states[:, None]]
    on_last_symbol = alpha[rows, :, 2 * lengths - 1] * (lengths > 0)[:, None]
    return (alpha[rows, :, 2 * lengths] + on_last_symbol).mean(1)
