"""Many classes, and held-out splits of small or imbalanced ones."""

import numpy as np
import pytest
from helpers import create_run_loader, make_color_images

import digits
from digits.checkpoint.file import open_model
from digits.data.partition import TRAIN, Partition


@pytest.mark.slow
def test_100_000_classes(run_train, run_command, run_evaluate):
    pixels = np.random.RandomState(0).randint(256, size=(100_000, 2, 2, 3), dtype=np.uint8)
    labels = np.arange(len(pixels))
    np.savez("many.npz", x_train=pixels, y_train=labels, x_test=pixels[:300], y_test=labels[:300])
    run = run_train("data.source=many.npz", "model.hidden=[4]", "epochs=0.002", report=True)
    assert run.report_file.stat().st_size < 2e6 and (run.path / "confusion.png").exists()
    results = run_evaluate(run.path)
    assert len(results["classes"]) == 100_000 and "confusion" not in results
    assert sum(count for *_, count in results["confused_pairs"]) == 300 * (1 - results["accuracy"])
    assert run_command("evaluate", run.path)[1].count("\n") < 40


@pytest.mark.parametrize("group_size", [1, 2])
def test_stratified_parts_have_their_fraction_of_each_class(group_size):
    sizes = np.array([1000, 200, 100])
    classes, keys = np.repeat([0, 1, 2], sizes), np.arange(1300, dtype=np.uint64) // group_size
    partition = Partition.from_keys(keys, [0.2, 0.1, 0], 0, group_size > 1)
    partition.stratify(classes)
    for part, fraction in (0, 0.2), (1, 0.08), (TRAIN, 0.72):
        assert np.bincount(classes[partition.list_part(part)]) == pytest.approx(fraction * sizes)
    assert (np.ptp(partition.parts.reshape(-1, group_size), 1) == 0).all()


def test_stratify_key(run_train):
    make_color_images(90).save("data")
    run = run_train("data.source=data", "data.stratify=yes", "data.test=0.3", "stop_at_step=0")
    assert (
        np.bincount(create_run_loader(open_model(run.path).metadata).dataset.targets).tolist()
        == [21] * 3
    )


@pytest.mark.slow
@pytest.mark.parametrize(("is_learnable", "low", "high"), [(True, 0.9, 1), (False, 0, 0.55)])
def test_small_source_is_calibrated(run_train, is_learnable, low, high):
    """Smoothing alone would give a confidence of 0.73, for memorized random labels too."""
    data = make_color_images(200)
    if not is_learnable:
        np.random.RandomState(0).shuffle(data.labels)
    data[:150].save("data")
    run = run_train("data.source=data", "label_smoothing=0.4", "optimizer.name=adam", "epochs=60")
    readings = digits.load(run.path).predict(data.pixels[150:])
    assert low < np.mean([reading.confidence for reading in readings]) < high
