"""A score is of the images that it names: given splits, groups, rare classes and calibration."""

import json
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest
import torch
from helpers import make_color_images
from PIL import Image
from torchvision import transforms

import digits
from digits.checkpoint.file import open_model
from digits.checkpoint.run_data import reload_splits
from digits.errors import UserError
from digits.tasks import Classification


def write_patients(columns, image_count=6):
    """40 patients, whose images are near copies. `columns` maps names to functions of a patient."""
    rng, rows = np.random.RandomState(0), [",".join(["filename", "label", *columns])]
    Path("images").mkdir(exist_ok=True)
    for patient in range(40):
        base, label = rng.randint(0, 250, (12, 12)), rng.choice(["healthy", "ill"])
        for index in range(image_count):
            path = f"images/{patient}-{index}.png"
            Image.fromarray((base + rng.randint(0, 5, base.shape)).astype(np.uint8)).save(path)
            cells = [str(compute(patient, index)) for compute in columns.values()]
            rows.append(",".join([path, label, *cells]))
    Path("all.csv").write_text("\n".join(rows))


def list_split_patients(run):
    metadata = open_model(run.path).metadata
    splits = reload_splits(metadata, Classification(metadata.classes)).to_dict()
    return {
        name: {int(Path(dataset.source.paths[row]).name.split("-")[0]) for row in dataset.rows}
        for name, dataset in ((name, split.dataset) for name, split in splits.items())
    }


@pytest.mark.slow
def test_given_validation_split_is_the_final_score(run_train, run_command, capsys):
    make_color_images(60).save("data/train")
    make_color_images(21, seed=1).save("data/val")
    run = run_train("data.source=data", report=True)
    output, summary = capsys.readouterr().out, run.read_summary()
    assert "60 train" in output and "validation accuracy" in output and "test acc" not in output
    assert summary["val_count"] == 21 and not [key for key in summary if key.startswith("test_")]
    page = run.report_file.read_text()
    assert "Validation accuracy" in page and "test set" not in page
    results = json.loads(run_command("evaluate", run.path, "--json")[1])
    assert (results["count"], results["accuracy"]) == (21, summary["val_accuracy"])
    other = run_train("data.source=data", config="mlp-deep", name="other")  # It sets a fraction.
    assert other.read_summary()["val_count"] == 21
    assert "Best by validation accuracy" in run_command("report", run.path, other.path)[1]
    assert "already finished, at validation" in run_command("train", "--config", run.config_file)[1]
    carved = run_train("data.source=data", "data.test=0.2", name="carved")
    assert 5 < carved.read_summary()["test_count"] < 20


def test_test_fraction_must_leave_a_score(run_train):
    make_color_images(60).save("data")
    with pytest.raises(UserError, match="no images to score"):
        run_train("data.source=data", "data.test=0")
    with pytest.raises(UserError, match="has a test split"):
        run_train("data.test=0.2")
    run = run_train("data.source=data", "data.test=0", "data.validation=0.2", "epochs=1")
    assert "val_count" in run.read_summary()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("columns", "overrides"),
    [
        ({"patient_id": lambda patient, _: patient}, []),
        ({"PatientID": lambda p, _: f"P{p}", "study_id": lambda p, i: f"{p}-{i % 2}"}, []),
        ({"fold": lambda patient, _: patient % 5}, []),
        (
            {
                "patient": lambda p, _: p,
                "age_group": lambda p, _: p % 2,
                "sex_id": lambda p, _: p % 2,
            },
            [],
        ),
        ({"animal": lambda patient, _: patient}, ["data.group_column=animal"]),
    ],
    ids=["patient", "nested", "fold", "attributes", "declared"],
)
def test_group_stays_in_one_split(run_train, columns, overrides):
    write_patients(columns)
    run = run_train("data.source=all.csv", "data.validation=0.2", "epochs=1", *overrides)
    patients = list_split_patients(run)
    assert sum(map(len, patients.values())) == 40 and all(patients.values())
    assert 3 <= len(patients["test"]) <= 8


def test_ambiguous_groups_are_refused_and_unused_columns_named(run_train, capsys):
    columns = {"patient_id": lambda p, _: p, "writer": lambda _, i: i, "age": lambda p, _: p}
    write_patients(columns)
    with pytest.raises(UserError, match=r"patient_id or writer: set data\.group_column"):
        run_train("data.source=all.csv")
    run_train("data.source=all.csv", "data.group_column=patient_id", "epochs=1")
    assert "are not used: writer, age" in capsys.readouterr().err


def test_group_in_two_given_splits(run_train, capsys):
    write_patients({"patient_id": lambda p, _: p, "split": lambda _, i: "train" if i else "test"})
    run_train("data.source=all.csv", "epochs=1")
    assert "in several of the given splits" in capsys.readouterr().err
    with pytest.raises(UserError, match="in several of the given splits"):
        run_train("data.source=all.csv", "data.group_column=patient_id", name="declared")


@pytest.mark.slow
@pytest.mark.parametrize(
    "column",
    [{"is_valid": lambda p, _: p < 10}, {"fold": lambda p, _: "val" if p < 10 else "train"}],
    ids=["is_valid", "split names"],
)
def test_split_column_of_another_name(run_train, run_evaluate, column):
    write_patients(column)
    run = run_train("data.source=all.csv", "epochs=1")
    assert run.read_summary()["val_count"] == 60
    assert list_split_patients(run)["validation"] == set(range(10))
    assert run_evaluate(run.path, "--data", "all.csv")["count"] == 60


def test_majority_class_model_shows_balanced_accuracy(run_train, run_command, capsys):
    images = np.random.RandomState(0).randint(0, 256, (300, 8, 8), np.uint8)
    np.savez("data.npz", x=images, y=(np.arange(300) < 12).astype(int))
    for seed in range(3):
        run = run_train("data.source=data.npz", f"data.seed={seed}", "epochs=2", name=str(seed))
        summary = run.read_summary()
        assert summary["test_accuracy"] > 0.85 and summary["test_balanced_accuracy"] == 0.5
    assert "balanced accuracy 50.00%" in capsys.readouterr().out
    assert "balanced accuracy 50.00%" in run_command("evaluate", run.path)[1]


def test_classification_scores_match_their_definitions():
    metrics = Classification(list("abcdefg")).create_metrics()
    outputs = torch.arange(7.0).repeat(4, 1)  # Every prediction is g, and then f, e, d and c.
    metrics.update(outputs, torch.tensor([6, 6, 2, 1]), np.arange(4))
    expected = {"accuracy": 1 / 2, "balanced_accuracy": 1 / 3, "macro_f1": 2 / 9}
    assert metrics.compute() == pytest.approx(
        expected | {"top5_accuracy": 3 / 4, "loss": metrics.compute()["loss"]}
    )


class ListDataset:
    def __init__(self, images, labels, classes, transform=lambda image: image):
        self.images, self.labels, self.classes, self.transform = images, labels, classes, transform

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.transform(Image.fromarray(self.images[index])), self.labels[index]


class LabelRecorder:
    labels: ClassVar = set()

    def on_batch(self, trainer, batch):
        self.labels.update(batch.labels.tolist())


@pytest.mark.slow
@pytest.mark.parametrize("is_dataset", [False, True])
def test_rare_class_keeps_a_training_image(is_dataset):
    images = np.random.RandomState(0).randint(0, 256, (100, 8, 8), np.uint8)
    labels = np.concatenate([np.zeros(60, int), np.arange(1, 41)])
    data = (
        ListDataset(images, labels, list(map(str, range(41)))) if is_dataset else (images, labels)
    )
    LabelRecorder.labels.clear()
    overrides = {"epochs": 1, "data.validation": 0.2, "callbacks": LabelRecorder}
    digits.train("mlp", overrides | ({} if is_dataset else {"data.limit": 45}), data=data)
    assert LabelRecorder.labels == set(range(41))


@pytest.mark.slow
def test_dataset_transform_is_never_approximated():
    colors = make_color_images(60, size=(30, 48))
    transform = transforms.Compose([transforms.Resize(20), transforms.CenterCrop(16)])
    dataset = ListDataset(colors.pixels, colors.labels, colors.classes, transform)
    result = digits.train("mlp", {"epochs": 1}, data=dataset)
    assert result.summary["test_seen_in_training"] is None
    model = digits.load(result.path)
    assert "Dataset gave images of 16 x 16" in model.predict(colors.pixels[0]).reason
    with pytest.raises(UserError, match="Dataset gave images"):
        model.predict(colors.pixels)
    texts = [model.predict(dataset[index][0]).text for index in range(60)]
    accuracy = np.mean(np.array(texts) == colors.label_names)
    assert accuracy == model.evaluate(dataset)["accuracy"]


@pytest.mark.slow
def test_temperature_is_fitted_on_unseen_images(run_train, mnist, capsys):
    """Half of the labels are random, so a fit on memorized images would be overconfident."""
    data, rng = mnist[0][:1000], np.random.RandomState(0)
    labels = np.where(rng.rand(1000) < 0.5, rng.randint(10, size=1000), data.labels)
    pixels = data.pixels
    np.savez(
        "a.npz",
        x_train=pixels[:600],
        y_train=labels[:600],
        x_test=pixels[600:],
        y_test=labels[600:],
    )
    run = run_train("data.source=a.npz", "epochs=60", "label_smoothing=0.1", "optimizer.lr=0.1")
    assert "calibration: held out" in capsys.readouterr().out
    assert run.read_rows()[-1]["epoch_accuracy"] > 0.99
    confidence = digits.load(run.path).compute_logits(pixels[600:]).softmax(1).amax(1).mean()
    assert confidence.item() == pytest.approx(run.read_summary()["test_accuracy"], abs=0.15)
