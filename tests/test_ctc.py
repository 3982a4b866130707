"""Compare the CTC loss, decoding and text metrics with torch and with brute force."""

from collections import Counter
from itertools import groupby, product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from digits.decoding import compute_likelihoods, decode
from digits.tasks import TextRecognition
from digits.tasks.ctc_loss import ctc_loss
from digits.tasks.text_metrics import align_texts

CLASSES = ["", "1", "2", ".", " ", "?"]
LABEL_BATCHES = st.lists(st.lists(st.integers(1, 3), max_size=5), min_size=1, max_size=4)


def pad_labels(labels):
    return torch.tensor([label + [0] * (5 - len(label)) for label in labels])


def make_logits(path, logit_scale=12.0):
    """Return logits whose argmax is `path`, in which _ is the blank."""
    return logit_scale * np.eye(len(CLASSES))[[CLASSES.index(c.strip("_")) for c in path]]


@given(LABEL_BATCHES, st.integers(9, 14), st.integers(0, 99))
def test_ctc_loss_and_gradient_match_torch(labels, frame_count, seed):
    generator = torch.Generator().manual_seed(seed)
    logits = (3 * torch.randn(len(labels), frame_count, 4, generator=generator)).requires_grad_()
    lengths = [frame_count] * len(labels), list(map(len, labels))
    log_probs = logits.log_softmax(2).transpose(0, 1)
    expected = F.ctc_loss(log_probs, pad_labels(labels), *lengths, reduction="none")
    actual = ctc_loss(logits, pad_labels(labels))
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(x.sum(), logits) for x in (actual, expected)), atol=1e-4, rtol=0
    )
    likelihoods = compute_likelihoods(list(logits.detach().numpy()), labels)
    assert -np.log(likelihoods) == pytest.approx(expected.tolist(), rel=1e-4)


def test_infeasible_label_has_infinite_loss():
    assert ctc_loss(torch.zeros(1, 4, 3), torch.tensor([[1, 1, 1]])).isinf().all()


def test_label_smoothing_excludes_blanks():
    logits = torch.zeros(1, 2, 4)
    logits[0, 0, 0] = logits[0, 1, 2] = 30
    logits.requires_grad_()
    ctc_loss(logits, torch.tensor([[2]]), 0.3).backward()
    torch.testing.assert_close(logits.grad[0], torch.tensor([[0, 0, 0, 0], [0, -0.1, 0.2, -0.1]]))


@pytest.mark.parametrize("seed", range(5))
def test_confidence_sums_over_all_paths(seed):
    logits = 2 * np.random.RandomState(seed).randn(5, 4)
    probabilities, likelihoods = torch.tensor(logits).softmax(1).numpy(), Counter()
    for path in product(range(4), repeat=5):
        likelihoods["".join(CLASSES[c] for c, _ in groupby(path))] += probabilities[
            range(5), path
        ].prod()
    [(text, confidence, _)] = decode([logits], CLASSES[:4])
    assert confidence == pytest.approx(likelihoods[text])


@pytest.mark.parametrize(
    ("path", "text"),
    [
        ("____", ""),
        ("11_1.22", "11.2"),
        (" 1 _ 2_ ", "1 2"),
        (f"1{'_' * 40}2", "1 2"),
        (f"1 {'_' * 40}2", "1 2"),
    ],
)
def test_decode_collapses_paths(path, text):
    assert decode([make_logits(path)], CLASSES)[0].text == text


def test_decode_sums_symbol_probability_across_frames():
    probabilities = np.array([[0.6, 0.4], [0.6, 0.4]])
    assert decode([np.log(probabilities)], ["", "1"])[0][:2] == ("1", pytest.approx(0.64))


def test_unknown_symbol_has_zero_confidence():
    assert decode([make_logits("1_?_2")], CLASSES)[0][:2] == ("1?2", 0)


def test_ensemble_confidence_is_independent_of_alignment():
    agreeing, disagreeing = (
        np.stack([make_logits("1__2"), make_logits(other)]) for other in ("_12_", "_1__")
    )
    first, second = decode([agreeing, disagreeing], CLASSES)
    assert first[:2] == ("12", pytest.approx(1, abs=1e-3))
    assert second.confidence == pytest.approx(0.5, abs=1e-3)


def compute_text_metrics(paths, labels, unreadable=(), ignored_symbols=""):
    task = TextRecognition(CLASSES, ignored_symbols)
    metrics, logits = task.create_metrics(), torch.tensor(np.stack(list(map(make_logits, paths))))
    metrics.update(logits, torch.from_numpy(task.encode_targets(labels)), np.arange(len(labels)))
    metrics.add_unreadable(task.encode_targets(unreadable))
    return metrics


def test_text_metrics():
    arguments = ["1.2_", "1_1_", "____", "2___"], ["12", "11", "", "112"], ["121"]
    metrics = compute_text_metrics(*arguments)
    scores, confusion = metrics.compute(), metrics.compute_confusion_matrix()
    assert scores["accuracy"] == 2 / 5
    assert scores["character_error_rate"] == (1 + 2 + 3) / (7 + 3)
    assert confusion[0, 3] == 1 and confusion[1, 0] == 2
    assert compute_text_metrics(*arguments, ".").compute()["accuracy"] == 3 / 5
    filtered_scores = compute_text_metrics(["1.1"], ["11"], ignored_symbols=".").compute()
    assert filtered_scores == pytest.approx(
        {"loss": 0, "accuracy": 1, "character_error_rate": 0}, abs=1e-3
    )


def test_training_accuracy_uses_greedy_path():
    paths = ["11_1", "1_1_", "____", "12_2", "1___", "_2_1"]
    logits = torch.tensor(np.stack(list(map(make_logits, paths))))
    labels = torch.tensor([[1, 1], [1, 0], [0, 0], [1, 2], [1, 2], [2, 1]])
    scores = TextRecognition(CLASSES).compute_scores(logits, labels)
    assert scores["accuracy"].tolist() == [1, 0, 1, 0, 0, 1]


@pytest.mark.parametrize(
    ("label", "prediction", "expected_distance"),
    [("kitten", "sitting", 3), ("", "12", 2), ("1000", "100", 1), ("12", "21", 2)],
)
def test_edit_distance(label, prediction, expected_distance):
    assert sum(a != b for a, b in align_texts(label, prediction)) == expected_distance


def test_coverage_counts_unreadable_images_as_rejected():
    metrics = TextRecognition(CLASSES).create_metrics()
    metrics.add_texts(["1"] * 4, ["1", "2"] * 2, np.array([0.95, 0.9, 0.6, 0.2]), np.arange(4))
    metrics.add_unreadable(np.ones((1, 1)))
    rows = metrics.compute_coverage([0, 0.5, 0.9, 0.99]).tolist()
    assert rows == [[0, 0.8, 0.5], [0.5, 0.6, 1 / 3], [0.9, 0.4, 0.5], [0.99, 0, 0]]
