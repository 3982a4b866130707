"""The multilabel task and a user's regression task end to end, and calibration."""

import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import disable_reports, train_in_process
from fixtures.format_2 import write_dataset
from helpers import ROOT, TIMING_KEYS, assert_runs_identical, start_ranks, wait_for_exit
from PIL import Image

import digits
from digits.checkpoint.run_directory import RunDirectory
from digits.distributed.ranks import SINGLE_PROCESS
from digits.errors import UserError
from digits.scores import get_final_scores
from digits.tasks import Classification, Metrics, MultiLabel
from digits.tasks.calibration import fit_temperature
from digits.tasks.readings import Glyph, Reading

TAGS = ["blue", "green", "red"]
TRAIN_COUNT, TEST_COUNT = 160, 50
OVERRIDES = ["model.hidden=16", "model.normalize=yes", "optimizer.lr=0.01", "batch_size=16"]
RMSE_MODULE = """
import regression
from digits.tasks import Metrics

class RMSE(Metrics):
    def update(self, outputs, targets, indices):
        super().update(outputs, targets, indices)
        self.counts["squared_error"] += float((outputs - targets).square().sum())

    def compute(self):
        mean = self.counts["squared_error"] / self.counts["evaluated"]
        return super().compute() | {"rmse": mean**0.5}

class Regression(regression.Regression):
    def create_metrics(self):
        return RMSE(self)
"""
VECTOR_MODULE = """
import numpy as np
import regression
from digits.tasks import Predictions

class Regression(regression.Regression):
    @classmethod
    def find_classes(cls, labels):
        return ["red", "green", "blue"]

    def encode_targets(self, labels):
        return np.array([label.split() for label in labels], np.float32)

    def decode_predictions(self, outputs):
        return Predictions(list(map(str, outputs.tolist())))
"""
REGRESSION_TASK = "model.task=rmse:Regression"


def generate_samples():
    """Return images, and multi-hot targets for their bright channels. Noise forces some errors."""
    rng, count = np.random.RandomState(0), TRAIN_COUNT + TEST_COUNT
    targets = rng.rand(count, 3) < [0.2, 0.4, 0.6]
    levels = (70 + 80 * targets + 22 * rng.randn(count, 3)).clip(0, 235)
    images = levels[:, None, None, ::-1] + rng.randint(20, size=(count, 8, 8, 3))
    return images.astype(np.uint8), targets


IMAGES, TARGETS = generate_samples()
BRIGHTNESS = (IMAGES.mean((1, 2, 3)) / 25 - 4).round(4)  # Of both signs, with a deviation near 1.
TEST_IMAGES, TEST_TARGETS = IMAGES[TRAIN_COUNT:], TARGETS[TRAIN_COUNT:]
TEST_FILES = [f"images/{index}.png" for index in range(TRAIN_COUNT, len(IMAGES))]


def join_tags(target):
    return "|".join(np.compress(target, TAGS))


def write_manifest(label_header, labels):
    Path("images").mkdir()
    rows = [f"filename,split,{label_header}"]
    for index, (image, label) in enumerate(zip(IMAGES, labels, strict=True)):
        Image.fromarray(image).save(f"images/{index}.png")
        rows.append(f"images/{index}.png,{'train' if index < TRAIN_COUNT else 'test'},{label}")
    Path("labels.csv").write_text("\n".join(rows))
    return "labels.csv"


def train_model(*overrides, name="run"):
    epochs = [] if any(each.startswith("epochs=") for each in overrides) else ["epochs=3"]
    train_in_process("--config=mlp-adam", *OVERRIDES, *epochs, *overrides, f"run_dir={name}")
    return RunDirectory(Path(name))


def compute_outputs(run_dir):
    with torch.no_grad():
        images = torch.from_numpy(TEST_IMAGES).permute(0, 3, 1, 2) / 255
        return digits.load(run_dir, trust_code=True).module(images)


def compute_tag_scores(predicted, is_readable=True):
    """From precision and recall. An unreadable image has no predicted tag, and never matches."""

    def compute_f1(predictions, targets):
        precision, recall = targets[predictions].mean(), predictions[targets].mean()
        return 2 * precision * recall / (precision + recall)

    predicted = np.asarray(predicted) & np.reshape(is_readable, (-1, 1))
    return {
        "accuracy": ((predicted == TEST_TARGETS).all(1) & is_readable).mean(),
        "macro_f1": np.mean(list(map(compute_f1, predicted.T, TEST_TARGETS.T, strict=True))),
        "micro_f1": compute_f1(predicted, TEST_TARGETS),
    }


def assert_scores(results, expected):
    assert {name: results[name] for name in expected} == pytest.approx(expected, rel=1e-4)


def assert_onnx_matches(run_command, task_name):
    onnxruntime = pytest.importorskip("onnxruntime")
    assert run_command("export", "run", "model.onnx", "--trust-code")[0] == 0
    session = onnxruntime.InferenceSession("model.onnx")
    [outputs] = session.run(None, {"images": TEST_IMAGES.transpose(0, 3, 1, 2) / np.float32(255)})
    np.testing.assert_allclose(outputs, compute_outputs("run"), atol=1e-4)
    properties = session.get_modelmeta().custom_metadata_map
    assert properties["task"] == task_name
    assert json.loads(properties["classes"]) == digits.load("run", trust_code=True).classes


@pytest.fixture
def multilabel():
    """The overrides for a multilabel run on a manifest of tags."""
    source = write_manifest("label", map(join_tags, TARGETS))
    return ["model.task=multilabel", f"data.source={source}"]


@pytest.fixture
def regression(write_plugin):
    """The overrides for a run of the documented regression task, extended with RMSE."""
    page = (ROOT / "docs/extending.md").read_text()
    write_plugin(
        "regression", re.search(r"```python\n(# regression\.py\n.*?)```", page, re.DOTALL)[1]
    )
    write_plugin("rmse", RMSE_MODULE)
    return [REGRESSION_TASK, f"data.source={write_manifest('label', BRIGHTNESS)}"]


class TaggedDataset(torch.utils.data.Subset):
    def __init__(self, indices, classes):
        super().__init__(list(zip(IMAGES, torch.tensor(TARGETS).float(), strict=True)), indices)
        if classes:
            self.classes = classes


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["tags", "columns", "arrays", "dataset", "unnamed dataset"])
def test_multilabel_sources(kind):
    overrides, data = dict(each.split("=") for each in OVERRIDES), None
    overrides |= {"model.task": "multilabel", "epochs": 3, "run_dir": "run"}
    classes = ["0", "1", "2"] if kind in ("arrays", "unnamed dataset") else TAGS
    splits = {"train": range(TRAIN_COUNT), "test": range(TRAIN_COUNT, len(IMAGES))}
    if kind == "tags":
        overrides["data.source"] = write_manifest("label", map(join_tags, TARGETS))
    elif kind == "columns":
        cells = (",".join(map(str, target.astype(int))) for target in TARGETS)
        overrides["data.source"] = write_manifest(",".join(TAGS), cells)
    elif kind == "arrays":
        data = {name: (IMAGES[indices], TARGETS[indices]) for name, indices in splits.items()}
    else:
        declared = TAGS if kind == "dataset" else None
        data = {name: TaggedDataset(indices, declared) for name, indices in splits.items()}
    with disable_reports():
        summary = digits.train("mlp-adam", overrides, data=data).summary
    model, expected = digits.load("run"), compute_tag_scores(compute_outputs("run") > 0)
    assert model.classes == classes and 0.7 < expected["accuracy"] < 1
    assert_scores(get_final_scores(summary), expected)
    assert_scores(model.evaluate(data), expected)


def write_columns(header, columns=slice(None)):
    return write_manifest(header, (",".join(map(str, t[columns].astype(int))) for t in TARGETS))


@pytest.mark.parametrize(
    ("selection", "expected"), [("red", ["red"]), ("[red,blue]", ["red", "blue"])]
)
def test_selected_columns_name_tags(selection, expected):
    overrides = [f"data.source={write_columns(','.join(TAGS))}", f"data.label_column={selection}"]
    train_model("model.task=multilabel", *overrides)
    targets = TEST_TARGETS[:, [TAGS.index(tag) for tag in expected]]
    assert digits.load("run").classes == expected
    assert ((compute_outputs("run") > 0).numpy() == targets).mean() > 0.8


@pytest.mark.parametrize(
    ("header", "task", "message"),
    [
        ("person,car,digit", "multilabel", "data.label_column=person,car,digit"),
        ("red,Red,blue", "multilabel", "must be distinct"),
        ("blue,green,red", "classification", "set model.task=multilabel"),
    ],
)
def test_ambiguous_tag_columns_are_refused(header, task, message):
    with pytest.raises(UserError, match=message):
        train_model(f"model.task={task}", f"data.source={write_columns(header)}")


@pytest.mark.parametrize("separator", [";", ", ", " "])
def test_other_tag_separators_are_refused(separator):
    labels = (f'"{join_tags(target).replace("|", separator)}"' for target in TARGETS)
    with pytest.raises(UserError, match="separate the tags"):
        train_model("model.task=multilabel", f"data.source={write_manifest('label', labels)}")


def test_missing_tag_column_is_refused(multilabel, run_evaluate):
    train_model(*multilabel, "epochs=1")
    shutil.rmtree("images")
    with pytest.raises(UserError, match="no column for the tag 'red'"):
        run_evaluate("run", "--data", write_columns("blue,green", slice(2)))


def test_multi_hot_array_keeps_unused_column():
    data = IMAGES, TARGETS & [True, False, True]
    with disable_reports():
        digits.train("mlp-adam", {"model.task": "multilabel", "run_dir": "run"}, data=data)
    assert digits.load("run").classes == ["0", "1", "2"]


@pytest.mark.slow
def test_multilabel_finetuning_does_not_drop_tags_by_default(multilabel):
    train_model(*multilabel)
    rows = Path("labels.csv").read_text().splitlines()
    Path("subset.csv").write_text("\n".join(row for row in rows if "blue" not in row))
    arguments = ["--config=finetune", "init_from=run", "data.source=subset.csv", "epochs=1"]
    with pytest.raises(UserError, match="lacks some of the model's classes"):
        train_in_process(*arguments, "run_dir=refused")
    for rehearse, expected in [("labels.csv", TAGS), ("none", TAGS[1:])]:
        train_in_process(*arguments, f"data.rehearse={rehearse}", f"run_dir=runs/{rehearse}")
        assert digits.load(f"runs/{rehearse}").classes == expected


def test_multilabel_unreadable_images(multilabel, run_evaluate):
    is_readable = np.ones(TEST_COUNT, bool)
    is_readable[[TEST_TARGETS.sum(1).argmin(), TEST_TARGETS.sum(1).argmax()]] = False
    for path in np.compress(~is_readable, TEST_FILES):
        Path(path).write_text(f"{path} is not an image")
    summary, results = train_model(*multilabel).read_summary(), run_evaluate("run")
    predicted = (compute_outputs("run") > 0).numpy()
    assert_scores(get_final_scores(summary), compute_tag_scores(predicted, is_readable))
    assert_scores(results, compute_tag_scores(predicted, is_readable))
    assert (results["count"], results["unreadable"]) == (TEST_COUNT, 2)
    recalls = (predicted & TEST_TARGETS)[is_readable].sum(0) / TEST_TARGETS.sum(0)
    assert results["per_class"] == pytest.approx(dict(zip(TAGS, recalls, strict=True)))


@pytest.mark.slow
@pytest.mark.parametrize("member_count", [1, 2])
def test_multilabel_predictions(multilabel, run_predict, run_evaluate, member_count):
    runs = [train_model(*multilabel, f"seed={n}", name=f"run{n}").path for n in range(member_count)]
    expected = np.mean([compute_outputs(run).sigmoid().numpy() for run in runs], 0)
    records = run_predict(*runs, *TEST_FILES, "--probabilities")
    assert [record["text"] for record in records] == list(map(join_tags, expected > 0.5))
    assert {"", "green|red"} <= {record["text"] for record in records}
    probabilities = [[r["digits"][0]["probabilities"][tag] for tag in TAGS] for r in records]
    np.testing.assert_allclose(probabilities, expected, atol=1e-5)
    confidence = np.maximum(expected, 1 - expected).prod(1)
    assert [record["confidence"] for record in records] == pytest.approx(confidence, abs=1e-4)
    assert_scores(run_evaluate(*runs), compute_tag_scores(expected > 0.5))


@pytest.mark.slow
def test_multilabel_report(multilabel, run_command):
    summary = train_model(*multilabel, "label_smoothing=0.1").read_summary()
    assert run_command("report", "run")[0] == 0
    page = Path("run/report.html").read_text()
    assert f"exact match (95% interval)</dt><dd>{summary['test_accuracy']:.2%}" in page
    assert Path("run/per-class.png").exists() and not Path("run/confusion.png").exists()
    macro_f1 = re.search(r"macro f1 ([\d.%]+)", run_command("evaluate", "run")[1])[1]
    assert macro_f1 == re.search(r"Macro f1 \(test\)</dt><dd>([\d.%]+)", page)[1]


@pytest.mark.slow
def test_multilabel_onnx(multilabel, run_command):
    train_model(*multilabel, "label_smoothing=0.1")
    assert_onnx_matches(run_command, "multilabel")


@pytest.mark.parametrize("member_count", [1, 2])
def test_regression_predictions(regression, run_predict, run_evaluate, member_count):
    runs = [train_model(*regression, f"seed={n}", name=f"run{n}").path for n in range(member_count)]
    expected = np.mean([compute_outputs(run)[:, 0].numpy() for run in runs], 0)
    records = run_predict(*runs, *TEST_FILES, "--trust-code")
    assert [record["digit"] for record in records] == pytest.approx(expected, abs=1e-5)
    assert all(record["confidence"] is None for record in records)
    errors, results = expected - BRIGHTNESS[TRAIN_COUNT:], run_evaluate(*runs, "--trust-code")
    mse = np.square(errors).mean()
    assert_scores(results, {"loss": mse, "rmse": mse**0.5, "mae": np.abs(errors).mean()})
    assert results["rmse"] < BRIGHTNESS.std() / 2 and "accuracy" not in results


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["arrays", "dataset"])
def test_vector_targets_reach_custom_task(regression, write_plugin, kind):
    write_plugin("vectors", VECTOR_MODULE)
    targets = (IMAGES.mean((1, 2)) / 50 - 2).astype(np.float32)
    pairs = torch.utils.data.Subset(list(zip(IMAGES, targets, strict=True)), range(len(IMAGES)))
    overrides = dict(each.split("=") for each in OVERRIDES)
    overrides |= {"model.task": "vectors:Regression", "run_dir": "run"}
    with disable_reports():
        digits.train("mlp-adam", overrides, data=(IMAGES, targets) if kind == "arrays" else pairs)
    errors = compute_outputs("run").numpy() - targets[TRAIN_COUNT:]
    assert errors.std() < targets.std() / 4


def test_regression_text_is_not_rounded():
    values = [1283230.175, float(np.float32(0.1))]
    texts = [Reading((Glyph(value, None, (0, 0, 1, 1), None, None),)).text for value in values]
    assert texts == ["1283230.175", "0.1"]


def test_infinite_target_is_refused(regression):
    text = Path("labels.csv").read_text()
    Path("labels.csv").write_text(text.replace(f"train,{BRIGHTNESS[0]}", "train,inf"))
    with pytest.raises(UserError, match="'inf' is not finite"):
        train_model(*regression)


@pytest.mark.parametrize("name", ["loss", "lr", "count"])
def test_reserved_score_name_is_refused(regression, write_plugin, name):
    write_plugin("renamed", Path("regression.py").read_text().replace('"mae"', repr(name)))
    with pytest.raises(UserError, match=f"cannot be named {name}"):
        train_model("model.task=renamed:Regression", regression[1])


def test_regression_excludes_unreadable_images(regression, run_evaluate):
    Path(TEST_FILES[0]).write_text("not an image")
    train_model(*regression)
    errors = (compute_outputs("run")[:, 0].numpy() - BRIGHTNESS[TRAIN_COUNT:])[1:]
    expected = {"mae": np.abs(errors).mean(), "rmse": np.square(errors).mean() ** 0.5}
    expected |= {"count": TEST_COUNT, "unreadable": 1}
    assert_scores(run_evaluate("run", "--trust-code"), expected)


@pytest.mark.slow
def test_regression_report_and_onnx(regression, run_command):
    summary = train_model(*regression).read_summary()
    assert run_command("report", "run")[0] == 0
    page = Path("run/report.html").read_text()
    assert f"<dd>{summary['test_rmse']:.4g}" in page and "highest loss" in page
    assert "Test accuracy" not in page
    assert_onnx_matches(run_command, "rmse:Regression")


def test_regression_stops_early_by_loss(regression):
    overrides = ["epochs=60", "patience=2", "data.validation=0.2", "test_every_epoch=yes"]
    run = train_model(*regression, *overrides)
    summary, rows = run.read_summary(), [row for row in run.read_rows() if "val_loss" in row]
    best = min(rows, key=lambda row: row["val_loss"])
    assert len(rows) < 60 and best is rows[-3] and best is not rows[0]
    assert summary["best_val_loss"] == pytest.approx(best["val_loss"])
    assert summary["test_rmse"] == pytest.approx(best["test_rmse"])
    assert "best_val_accuracy" not in summary


@pytest.mark.slow
def test_regression_sweep_ranks_by_loss(regression):
    overrides = dict(each.split("=") for each in [*OVERRIDES, *regression])
    overrides |= {"data.validation": 0.2, "run_dir": "sweep"}
    sweep = digits.sweep("mlp-adam", {"epochs": [0.1, 4]}, overrides)
    losses = {trial.path.name: trial.history[-1]["val_loss"] for trial in sweep.trials}
    assert [row["run"] for row in sweep.table] == sorted(losses, key=losses.get) != list(losses)
    assert [row["rank"] for row in sweep.table] == ["1", "2"]
    for row in sweep.table:
        assert float(row["val_rmse"]) ** 2 == pytest.approx(losses[row["run"]], rel=1e-3)


def test_regression_resumes_exactly(regression):
    overrides = [*regression, "data.validation=0.2", "model.dropout=0.1", "log_every=3"]
    train_model(*overrides, "stop_at_step=11")
    assert_runs_identical(train_model(*overrides), train_model(*overrides, name="uninterrupted"))


@pytest.mark.slow
@pytest.mark.parametrize("task", ["multilabel", "regression"])
def test_two_rank_metrics_match_single_rank(request, fork_process, task):
    overrides = [*request.getfixturevalue(task), "data.validation=0.2", "eval_batch_size=7"]
    overrides += ["epochs=2", "label_smoothing=0.1" if task == "multilabel" else "seed=1"]
    wait_for_exit(
        *start_ranks(fork_process, 2, "--config=mlp-adam", *OVERRIDES, *overrides, "run_dir=two")
    )
    run, expected = RunDirectory(Path("two")), train_model(*overrides)
    assert run.read_summary()["world_size"] == 2 and run.read_summary()["test_count"] == TEST_COUNT
    assert_scores(get_final_scores(run.read_summary()), get_final_scores(expected.read_summary()))
    for row, expected_row in zip(run.read_rows(), expected.read_rows(), strict=True):
        keys = expected_row.keys() - {*TIMING_KEYS, "watched"}
        assert_scores(row, {key: expected_row[key] for key in keys})


def test_custom_task_is_not_imported_without_consent(regression, run_command):
    train_model(*regression)
    del sys.modules["rmse"]
    finetuning = ["train", "--config=finetune", "init_from=run", regression[1], "run_dir=tuned"]
    for arguments, message in [
        (["evaluate", "run"], "--trust-code"),
        (["predict", "run", TEST_FILES[0]], "--trust-code"),
        (finetuning, f"add {REGRESSION_TASK}"),
    ]:
        with pytest.raises(UserError, match=message):
            run_command(*arguments)
    with pytest.raises(ValueError, match="trust_code=True"):
        digits.load("run")
    assert run_command("export", "run", "weights.pt")[0] == 0
    assert "rmse" not in sys.modules
    train_in_process(*finetuning[1:], REGRESSION_TASK, "epochs=1")
    assert "rmse" in sys.modules and "test_rmse" in RunDirectory(Path("tuned")).read_summary()


@pytest.mark.slow
@pytest.mark.parametrize("task", ["classification", "ctc", "multilabel", "regression"])
def test_summary_command_and_python_scores_agree(request, run_train, run_evaluate, task):
    if task == "classification":
        run = run_train("epochs=1", "label_smoothing=0.1", "data.validation=0.1")
    elif task == "ctc":
        write_dataset("lines")
        reader = ROOT / "tests/fixtures/small-reader.safetensors"
        overrides = [f"init_from={reader}", "data.source=lines", "data.rehearse=none", "epochs=1"]
        run = run_train(*overrides, "precision=fp32", config="finetune")
    else:
        run = train_model(*request.getfixturevalue(task))
    summary, results = run.read_summary(), run_evaluate("run", "--trust-code")
    assert digits.load("run", trust_code=True).evaluate() == results
    assert_scores(results, get_final_scores(summary) | {"count": summary["test_count"]})


def fit_on_cpu(task, logits, targets):
    batches = list(zip(logits.split(1000), targets.split(1000), strict=True))
    return fit_temperature(task, batches, SINGLE_PROCESS, torch.device("cpu"))


@pytest.mark.parametrize("temperature", [0.3, 1, 4])
@pytest.mark.parametrize("task_class", [Classification, MultiLabel])
def test_fit_temperature_recovers_scale(task_class, temperature):
    generator = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(20_000, len(TAGS), generator=generator)
    if task_class is MultiLabel:
        targets = logits.sigmoid().bernoulli(generator=generator)
    else:
        targets = logits.softmax(1).multinomial(1, generator=generator)[:, 0]
    fitted = fit_on_cpu(task_class(TAGS), logits * temperature, targets)
    assert fitted == pytest.approx(temperature, rel=0.03)


def test_fit_temperature_without_errors_limits_confidence():
    targets = torch.arange(98) % 2
    logits = 3 * torch.eye(2)[targets]
    temperature = fit_on_cpu(Classification(TAGS[:2]), logits, targets)
    # A label smoothing of 1 / (98 + 2) is divided between the two classes.
    assert float((logits / temperature).softmax(1).max()) == pytest.approx(0.995, abs=1e-4)


def test_validation_beyond_calibration_sample_is_scored_once(multilabel, run_evaluate, monkeypatch):
    manifest = Path("labels.csv").read_text().splitlines()
    Path("labels.csv").write_text("\n".join(manifest).replace(",test,", ",validation,"))
    validation_rows = [row.replace(",test,", ",") for row in manifest if ",test," in row]
    Path("validation.csv").write_text("\n".join(["filename,label", *validation_rows]))
    indices_by_pass, update = {}, Metrics.update

    def record_update(metrics, outputs, targets, indices):
        indices_by_pass.setdefault(metrics, []).extend(indices.tolist())
        update(metrics, outputs, targets, indices)

    monkeypatch.setattr(Metrics, "update", record_update)
    monkeypatch.setattr(MultiLabel, "max_calibration_images", 12)
    row = train_model(*multilabel, "label_smoothing=0.2", "eval_batch_size=8").read_rows()[-1]
    *validation_passes, _ = indices_by_pass.values()
    assert list(map(sorted, validation_passes)) == [list(range(TEST_COUNT))] * 3
    assert validation_passes[0][:10] == list(range(0, TEST_COUNT, 5))  # The calibration sample.
    assert digits.load("run").module.temperature != pytest.approx(1, abs=0.05)
    expected = {name: row[f"val_{name}"] for name in ("loss", "accuracy", "macro_f1")}
    assert_scores(run_evaluate("run", "--data", "validation.csv"), expected)
