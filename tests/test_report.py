import csv
import json
import re
import shutil
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image

from digits.checkpoint.report_data import ReportData
from digits.checkpoint.run_directory import RunDirectory
from digits.config.schema import Config
from digits.errors import UserError
from digits.report import charts, grids
from digits.report.intervals import compute_wilson_interval

FIGURES = {
    "curves",
    "confusion",
    "per-class",
    "coverage",
    "mistakes",
    "predictions",
    "samples",
    "learning",
}
REGRESSION_TASK = "my_tasks:Regression"


def list_figures(directory):
    return {path.stem for path in directory.glob("*.png")}


def read_results(directory):
    return list(csv.DictReader(Path(directory, "results.csv").read_text().splitlines()))


def write_run(path, scores, task=REGRESSION_TASK, validation_losses=(), watched=(), **settings):
    """Write a finished run of three epochs. `scores` are its test scores, without the prefix."""
    directory = RunDirectory(Path(path))
    directory.path.mkdir(parents=True)
    directory.lock_file.touch()
    config = Config().model_dump(mode="json") | settings
    config["model"]["task"] = task
    directory.config_file.write_text(yaml.safe_dump(config))
    rows = [
        {"step": 10 * epoch, "epoch": epoch, "stage": 0, "seconds": epoch, "val_callback": 7}
        | {prefix + name: 1 / epoch for prefix in ("", "epoch_") for name in scores}
        for epoch in (1, 2, 3)
    ]
    for row, loss in zip(rows, validation_losses, strict=False):
        row |= {f"val_{name}": loss if name == "loss" else loss / 2 for name in scores}
    for row, predictions in zip(rows, watched, strict=False):
        row["watched"] = predictions
    directory.metrics_file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    summary = {"finished": True, "steps": 30, "train_seconds": 3}
    summary |= {"test_count": 10, "test_seen_in_training": 0}
    summary |= {f"test_{name}": value for name, value in scores.items()}
    directory.summary_file.write_text(json.dumps(summary))
    return directory


def create_report_data(scores, labels, predicted, **fields):
    """Four images, of which the last two are the mistakes. Optional fields default to empty."""
    images = np.random.default_rng(0).integers(256, size=(4, 28, 28), dtype=np.uint8)
    arrays = {
        **dict.fromkeys(("samples", "augmented", "images"), images),
        **dict.fromkeys(("sample_labels", "labels"), labels),
        "classes": np.zeros(0, str),
        "watched": images[:1],
        "watched_labels": labels[:1],
        "first": 2,
        "predicted": predicted,
        "confidence": [np.nan] * 4,
        "is_ink": False,
        "coverage": np.zeros((0, 3)),
        "confusion": np.zeros((0, 0), int),
        "confused_pairs": np.zeros((0, 3), int),
        "class_counts": np.zeros((0, 2), int),
        "counts": [0, 9, 1],
        "score_names": list(scores),
        "score_values": list(scores.values()),
        "accuracy_title": "accuracy",
        "split_name": "test",
    }
    return ReportData(**{key: np.array(value) for key, value in (arrays | fields).items()})


@pytest.fixture
def drawn_sections(monkeypatch):
    """The tiles of each grid section that has been drawn, by title."""
    tiles_by_title, draw_grid = {}, grids.draw_grid

    def record_sections(*sections, **options):
        tiles_by_title.update(sections)
        return draw_grid(*sections, **options)

    monkeypatch.setattr(grids, "draw_grid", record_sections)
    return tiles_by_title


@pytest.fixture
def drawn_axes(monkeypatch):
    """The axes of each chart that has been drawn."""
    axes, render_png = [], charts.render_png

    def record_axes(figure):
        axes.extend(figure.axes)
        return render_png(figure)

    monkeypatch.setattr(charts, "render_png", record_axes)
    return axes


def test_finished_run_has_figures_and_self_contained_page(trained_run):
    assert list_figures(trained_run) == FIGURES
    assert all(
        np.asarray(Image.open(path).convert("L")).std() > 5 for path in trained_run.glob("*.png")
    )
    assert Image.open(trained_run / "learning.png").n_frames > 5
    links = re.findall(r'(?:src|href)="(.{5})', (trained_run / "report.html").read_text())
    assert links == ["data:"] * len(FIGURES)


@pytest.mark.slow
def test_report_from_checkpoint_matches_original(trained_run, run_command):
    shutil.copytree(trained_run, "run", ignore=shutil.ignore_patterns("*.png", "*.html", "*.npz"))
    run_command("report", "run")
    for name in ("curves.png", "confusion.png", "samples.png"):
        assert Path("run", name).read_bytes() == (trained_run / name).read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("step", [0, 13])
def test_unfinished_run_report(run_train, tiny_recipe, run_command, step):
    run = run_train(f"stop_at_step={step}", config=tiny_recipe)
    run_command("report", run.path)
    assert "unfinished" in run.report_file.read_text()
    assert "unfinished" not in run_train(config=tiny_recipe, report=True).report_file.read_text()


@pytest.mark.slow
def test_names_are_escaped(run_train, mnist, run_command):
    names = np.array(["<script>alert(1)</script>", r"$\frac$", "数\n字"])
    np.savez("odd.npz", x=mnist[0].pixels[:90], y=names[mnist[0].labels[:90] % 3])
    run = run_train("data.source=odd.npz", "wandb.name=<script>", name="<b>[red]$^$", report=True)
    assert "&lt;b&gt;" in run.report_file.read_text()
    output = run_command("report", run.path, run_train("data.source=odd.npz", name="_plain").path)[
        1
    ]
    assert "<b>[red]$^$" in output
    for page in (run.report_file, Path("comparison.html")):
        assert not re.search("<script|<b>", page.read_text())


@pytest.mark.slow
def test_comparison_lists_differing_keys(run_train, run_command):
    runs = [run_train(f"model.hidden={size}", "epochs=1", name=f"sweep/{size}") for size in (16, 8)]
    header, first, second, *_, page = run_command("report", "sweep")[1].splitlines()
    assert header.split()[:3] == ["Run", "model.hidden", "Parameters"]
    assert first.split()[:3] == ["8", "[8]", "6,370"]
    assert f"{runs[0].read_summary()['test_accuracy']:.2%} (" in second
    assert Path(page).with_suffix(".png").exists()
    with pytest.raises(UserError, match="not a run directory"):
        run_command("report", "nowhere")


def test_wilson_interval():
    assert compute_wilson_interval(0.81, 100) == pytest.approx((0.7222, 0.8749), abs=1e-4)
    assert compute_wilson_interval(1, 10) == pytest.approx((0.7225, 1), abs=1e-4)


@pytest.mark.slow
def test_comparison_lists_final_validation_score_and_failures(run_train, run_command):
    run = run_train("data.validation=0.2", "optimizer.lr=0.3", "epochs=12", name="sweep/1")
    scores = [row["val_accuracy"] for row in run.read_rows() if "val_accuracy" in row]
    assert scores[-1] < max(scores)
    Path("sweep.txt").write_text("epohcs=1\nepochs=1")
    with pytest.raises(UserError):
        run_train("--sweep", "sweep.txt", "--task", 1, name="sweep/2")
    _, first, second, *_ = run_command("report", "sweep")[1].splitlines()
    assert f"{scores[-1]:.2%}" in first and "failed: unknown key epohcs" in second
    assert run_train("--sweep", "sweep.txt", "--task", 2, name="sweep/2").read_summary()["finished"]


@pytest.mark.parametrize(
    ("scores", "expected_axes"),
    [({"loss": 0.5, "mae": 0.25, "r2": 0.9}, ["Loss", "mae"]), ({"loss": 0.5}, ["Loss"])],
)
def test_report_without_accuracy(run_command, drawn_sections, drawn_axes, scores, expected_axes):
    run = write_run("run", scores, validation_losses=[3, 2, 1], watched=[[["1.25", None]]])
    data = create_report_data(scores, ["1.5", "2", "3", "4"], ["1.25", "2", "7.5", "0.125"])
    np.savez(run.report_data_file, **asdict(data))
    run_command("report", "run")
    assert list_figures(run.path) == FIGURES - {"confusion", "per-class", "coverage"}
    assert [axes.get_ylabel() for axes in drawn_axes] == expected_axes * 2
    page = run.report_file.read_text()
    assert "Loss (test)</dt><dd>0.5000<" in page and "Unreadable, not evaluated" in page
    assert ("mae (test)</dt><dd>0.25<" in page) == ("mae" in scores)
    assert "accuracy" not in re.sub('src=".*"', "", page)
    worst = drawn_sections["The 2 of 9 test images with the highest loss"]
    assert [tile.caption for tile in worst] == ["7.5", "0.125"]
    assert drawn_sections["After step 10 (epoch 1.00)"][0].caption == "1.25"
    assert all(tile.is_wrong is None for tiles in drawn_sections.values() for tile in tiles)


def test_multilabel_report(run_command, drawn_sections):
    scores = {"loss": 0.5, "accuracy": 0.8, "macro_f1": 0.75}
    run = write_run("run", scores, "multilabel")
    data = create_report_data(
        scores,
        ["even|large", "", "even", "even|large|prime"],
        ["even|large", "", "", "even|large"],
        classes=["even", "large", "prime"],
        class_counts=[[9, 10], [10, 10], [9, 10]],
        confidence=[0.9, 0.8, 0.7, 0.6],
        counts=[8, 2, 0],
        accuracy_title="exact match",
    )
    np.savez(run.report_data_file, **asdict(data))
    run_command("report", "run")
    assert list_figures(run.path) == FIGURES - {"confusion", "coverage", "learning"}
    assert "Test exact match (95% interval)</dt><dd>80.00%" in run.report_file.read_text()
    assert [tile[1:] for tile in drawn_sections["The 2 most confident of 2 mistakes"]] == [
        ("(blank) (70%)", "true even", True),
        ("even|large (60%)", "true even|large|prime", True),
    ]

    np.savez(run.report_data_file, **asdict(replace(data, first=np.array(4))))
    run_command("report", "run")
    assert not Path("run/mistakes.png").exists()


def test_watched_predictions_are_indices_or_text(run_command, drawn_sections):
    scores, labels = {"loss": 0.5, "accuracy": 0.8}, ["1", "0", "1", "0"]
    watched = [[[0, 0.5]], [["0", 0.6]], [["1", None]]]
    run = write_run("run", scores, "classification", watched=watched)
    data = create_report_data(scores, labels, labels, classes=["1", "0"], counts=[8, 2, 0])
    np.savez(run.report_data_file, **asdict(data))
    run_command("report", "run")
    frames = [tiles[0] for title, tiles in drawn_sections.items() if title.startswith("After")]
    expected = [("1 (50%)", False), ("0 (60%)", True), ("1", False)]
    assert [(tile.caption, tile.is_wrong) for tile in frames] == expected


def write_format_2_report_data(run, labels, **fields):
    arrays = asdict(create_report_data({}, labels, labels))
    for key in ("class_counts", "counts", "score_names", "score_values", "accuracy_title"):
        del arrays[key]
    np.savez(run.report_data_file, **arrays | fields)


def test_format_2_classifier_report_data_migration():
    run = write_run("run", {"loss": 0.5, "accuracy": 0.7}, "classification")
    fields = {"classes": ["cat", "dog"], "confusion": [[3, 1], [1, 4]], "missed": [0, 1]}
    write_format_2_report_data(run, [1, 0, 0, 1], lines=np.zeros(0, int), **fields)
    data = run.read_report_data()
    assert data.labels.tolist() == data.predicted.tolist() == ["dog", "cat", "cat", "dog"]
    assert data.counts.tolist() == [7, 2, 1] and data.class_counts.tolist() == [[3, 4], [4, 6]]
    assert data.scores == {"loss": 0.5, "accuracy": 0.7} and data.accuracy_title == "accuracy"


def test_format_2_reader_report_data_migration():
    scores = {"loss": 0.5, "accuracy": 0.6, "character_error_rate": 0.2}
    run, labels = write_run("run", scores, "ctc"), ["12", "", "1", "21"]
    fields = {"classes": ["", "1", "2"], "confusion": [[0, 1, 0], [2, 5, 0], [0, 1, 6]]}
    write_format_2_report_data(run, labels, missed=0, lines=[6, 3, 1], **fields)
    data = run.read_report_data()
    assert data.labels.tolist() == labels and data.counts.tolist() == [6, 3, 1]
    assert data.class_counts.tolist() == [[0, 0], [5, 7], [6, 7]]
    assert data.scores == scores and data.accuracy_title == "exact match"


def test_format_1_report_data_migration():
    run = RunDirectory(Path(__file__).with_name("fixtures") / "format-1-finished")
    data = run.read_report_data()
    assert data.counts.tolist() == [13, 2, 0] and data.is_ink and data.coverage.shape == (0, 3)
    assert data.scores == pytest.approx({"loss": 0.7443, "accuracy": 13 / 15}, abs=1e-4)
    assert data.watched_labels.dtype.kind == "U"


def test_comparison_without_accuracy_ranks_by_loss(run_command, drawn_axes):
    for batch_size, loss in {16: 2.0, 32: 0.0, 64: 1.0}.items():
        for seed in (1, 2):
            write_run(
                f"all/{batch_size}-{seed}",
                {"loss": 5 - loss, "mae": 0.25},
                validation_losses=[9, loss + seed / 100, 8],
                batch_size=batch_size,
                seed=seed,
                patience=1,
            )
    output = run_command("report", "all")[1]
    assert "Best by mean validation loss: batch_size=32.\nIts margin exceeds" in output
    assert "Test mae" in output and "accuracy" not in output
    assert [axes.get_title("left") for axes in drawn_axes] == ["Training loss", "Validation mae"]
    rows = read_results("all")
    assert [(row["rank"], row["batch_size"]) for row in rows[::2]] == [
        ("1", "32"),
        ("2", "64"),
        ("3", "16"),
    ]
    assert ",".join(column for column in rows[0] if column not in ("seed", "batch_size")) == (
        "run,state,rank,val_accuracy,test_accuracy,test_loss,train_seconds,"
        "val_accuracy_mean,val_accuracy_std,test_accuracy_mean,test_accuracy_std,error,"
        "val_loss,val_mae,test_mae,val_loss_mean,val_loss_std,test_loss_mean,test_loss_std"
    )
    expected = {"val_loss": "0.01", "val_mae": "0.005", "test_mae": "0.25", "test_accuracy": ""}
    assert rows[0].items() >= expected.items()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("other_loss", "expected"), [(1, "within noise"), (2, "exceeds")])
def test_significance_with_zero_variance(run_command, other_loss, expected):
    for batch_size, loss in {16: 1, 32: other_loss}.items():
        for seed in (1, 2):
            write_run(f"all/{batch_size}-{seed}", {"loss": loss}, batch_size=batch_size, seed=seed)
    assert expected in run_command("report", "all")[1]


def test_different_tasks_are_not_ranked(run_command):
    write_run("all/a", {"loss": 2, "accuracy": 0.5}, "classification")
    write_run("all/b", {"loss": 1, "mae": 0.25})
    output = run_command("report", "all")[1]
    assert "differ in model.task" in output and "Best by" not in output
    cells = [(row["rank"], row["test_accuracy"], row["test_mae"]) for row in read_results("all")]
    assert cells == [("", "0.5", ""), ("", "", "0.25")]


def test_inapplicable_keys_are_not_differences(run_command):
    optimizers = [{"name": "sgd"}, {"name": "adam", "beta2": 0.9}, {"name": "adam", "beta2": 0.99}]
    for index, optimizer in enumerate(optimizers):
        write_run(f"all/{index}", {"loss": 1 + index}, optimizer=optimizer | {"lr": 0.01})
    assert "Best by test loss: optimizer.name=sgd." in run_command("report", "all")[1]
    assert [row["optimizer.beta2"] for row in read_results("all")] == ["", "0.9", "0.99"]
    run_command("report", "all/0", "all/1")
    assert "optimizer.beta2" not in read_results(".")[0]


@pytest.mark.slow
def test_comparison_keeps_edits_and_hides_paths(run_train, run_command, small_dataset, tmp_path):
    runs = []
    for user in ("alice", "bob"):
        Path(user).mkdir()
        source = shutil.copy(small_dataset.partition("=")[2], tmp_path / user / "data.npz")
        runs.append(run_train(f"data.source={source}", "epochs=1", name=str(len(runs))).path)
    run_command("report", *runs)
    for text in (Path(name).read_text() for name in ("results.csv", "comparison.html")):
        assert ".../data.npz (2)" in text and "alice" not in text
    Path("results.csv").write_text(edited := Path("results.csv").read_text() + "my note\n")
    for _ in range(2):
        run_command("report", *runs)
    assert [path.read_text() for path in Path().glob("results-edited-*")] == [edited]
