"""The docs' examples, run at small sizes, and their links and tables."""

import csv
import importlib
import json
import math
import re
import shlex
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from conftest import train_in_process
from drawings import draw_text
from helpers import ROOT, TRAIN_COMMAND, make_color_images, wait_for_exit
from PIL import Image

from digits.checkpoint.run_directory import RunDirectory
from digits.config.keys import KEYS
from digits.config.loading import find_recipes

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
CODE_BLOCK = re.compile(r"^```(sh|python|yaml|text)\n(.*?)^```", re.MULTILINE | re.DOTALL)
PREDICTION_LINE = re.compile(r"^(\S+\.png): (.*?)(?: \([\d.%, ]+\))?$", re.MULTILINE)
# By recipe: the sizes at which an example trains in seconds and still learns.
DEFAULT_OVERRIDES = {"data.limit": 4096, "batch_size": 32, "epochs": 1}
RECIPE_OVERRIDES = {
    "cifar10": {"batch_size": 8, "epochs": 2},
    "default": {"data.limit": 1024},
    "fast": {"data.limit": 1024},
    "finetune": {"batch_size": 16, "epochs": 8},
    "lenet": {"epochs": 2},
    "mlp-adam": {"epochs": 10},
    "numbers": {"data.limit": 6000, "batch_size": 16},
}
MIN_ACCURACY = 0.6  # A random classifier scores at most 0.5, and 0.1 on MNIST.
MAX_BRIGHTNESS_ERROR = 0.08  # The best constant prediction has a mean absolute error of 0.2.
TAGS = np.array(["red", "green", "blue"])
AMOUNTS = ["27.34", "72.43", "342", "4.37"]


def write_manifest(path, labels):
    rows = [("filename", "label"), *labels.items()]
    Path(path).write_text("".join(f"{name},{label}\n" for name, label in rows))


def save_image(path, image):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


@pytest.fixture
def labels(mnist):
    """Write the data that the examples name, and return each image's label by its path."""
    rng = np.random.default_rng(0)
    scans, amounts, tagged, brightness = {}, {}, {}, {}
    for index, (pixels, label) in enumerate(
        zip(mnist[1].pixels[:200], mnist[1].label_names, strict=False)
    ):
        scans[path := f"scans/{label}/{index}.png"] = label
        save_image(path, Image.fromarray(255 - pixels).resize((90, 90)))
    photos = {str(path): path.parent.name for path in make_color_images(150).save("photos")}
    for index in range(40):
        amounts[path := f"amounts/{index}.png"] = AMOUNTS[index % len(AMOUNTS)]
        save_image(path, draw_text(amounts[path], 0.4 + index / 100))
    for index in range(200):
        has_tag = rng.random(3) < 0.5
        tagged[path := f"tagged/{index}.png"] = "|".join(sorted(TAGS[has_tag]))
        pixels = rng.integers(0, 90, (16, 16, 3)) + 160 * has_tag
        save_image(path, Image.fromarray(pixels.astype(np.uint8)))
        pixels = rng.integers(0, 50, (8, 8)) + rng.integers(0, 205)
        brightness[path := f"brightness/{index}.png"] = pixels.mean() / 255
        save_image(path, Image.fromarray(pixels.astype(np.uint8)))
    write_manifest("amounts.csv", amounts)
    write_manifest("tags.csv", tagged)
    write_manifest("brightness.csv", brightness)
    return scans | photos | amounts | tagged | brightness


def get_option(arguments, name):
    return arguments[arguments.index(name) + 1] if name in arguments else None


def get_override(arguments, key):
    return dict(each.split("=", 1) for each in arguments if "=" in each).get(key)


def read_csv(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def check_run(directory):
    """The run in `directory` has finished and has learnt its data."""
    summary = RunDirectory(directory).read_summary()
    assert summary["finished"] and (directory / summary["checkpoint"]).is_file()
    if "test_mae" in summary:
        assert summary["test_mae"] < MAX_BRIGHTNESS_ERROR
    elif RunDirectory(directory).read_config()["data"]["source"] == "mnist-numbers":
        assert summary["test_character_error_rate"] < 0.5  # Few synthetic lines are exact yet.
    else:
        assert summary["test_accuracy"] > MIN_ACCURACY
    return summary


def check_comparison(directory, output):
    rows = read_csv(directory / "results.csv")
    assert len(rows) == len(list(directory.glob("*/summary.json"))) > 1
    assert rows[0]["rank"] == "1"
    for row in rows:
        summary = check_run(directory / row["run"])
        assert float(row["test_accuracy"]) == summary["test_accuracy"]
    assert re.search(r"\d\d\.\d+%", output)
    assert "<table" in (directory / "comparison.html").read_text()


class ExampleRunner:
    """Runs one page's `digits` commands, and checks what each prints and writes."""

    def __init__(self, command, fork, capsys, labels):
        self.command, self.fork, self.capsys, self.labels = command, fork, capsys, labels

    def run_command(self, text):
        program, subcommand, *arguments = shlex.split(text, comments=True)
        assert program == "digits"
        if subcommand == "train":
            self.run_training(arguments)
            return
        status, output = self.command(subcommand, *arguments)
        assert status == 0, self.command.errors
        getattr(self, f"check_{subcommand}")(arguments, output)

    def run_training(self, arguments):
        previous = set(Path("runs").glob("*"))
        recipe = get_option(arguments, "--config") or "default"
        overrides = DEFAULT_OVERRIDES | RECIPE_OVERRIDES.get(recipe, {})
        arguments = [each for each in arguments if each.partition("=")[0] not in overrides]
        arguments += [f"{key}={value}" for key, value in overrides.items()]
        if is_sweep := bool({"--multirun", "--sweep"} & set(arguments)):
            # A sweep forks, which is unsafe in the test process.
            output = wait_for_exit(self.fork(*TRAIN_COMMAND, *arguments))
        else:
            self.capsys.readouterr()
            train_in_process(*arguments)
            output = self.capsys.readouterr().out
        if run_dir := get_override(arguments, "run_dir"):
            directory = Path(run_dir)
        else:
            [directory] = set(Path("runs").glob("*")) - previous

        if is_sweep and "--task" not in arguments:
            check_comparison(directory, output)
        elif step := get_override(arguments, "stop_at_step"):
            summary = RunDirectory(directory).read_summary()
            assert (summary["finished"], summary["steps"]) == (False, int(step))
            assert f"saved at step {step}" in output
        else:
            summary = check_run(directory)
            assert format_main_score(summary) in output
        if get_override(arguments, "profile"):
            assert "forward" in output and "backward" in output
            assert json.loads((directory / "trace.json").read_text())["traceEvents"]
        if get_override(arguments, "callbacks"):
            assert all(row["grad_norm"] > 0 for row in RunDirectory(directory).read_rows())

    def check_evaluate(self, arguments, output):
        first_line = output.splitlines()[0]
        if source := get_option(arguments, "--data"):
            count = sum(path.startswith(f"{Path(source).stem}/") for path in self.labels)
            assert float(re.search(r"([\d.]+)%", first_line)[1]) > 100 * MIN_ACCURACY
        else:
            summary = check_run(Path(arguments[0]))
            count = summary["test_count"]
            assert format_main_score(summary) in first_line
        assert f"on {count:,} images" in first_line

    def check_predict(self, arguments, output):
        expected = {k: v for k, v in self.labels.items() if k.startswith(f"{arguments[1]}/")}
        if table := get_option(arguments, "--csv"):
            predictions = {row["input"]: row["digit"] for row in read_csv(table)}
        else:
            predictions = dict(PREDICTION_LINE.findall(output))
        assert expected and predictions.keys() == expected.keys()
        if arguments[1] == "brightness":
            errors = [abs(float(predictions[path]) - expected[path]) for path in expected]
            assert np.mean(errors) < MAX_BRIGHTNESS_ERROR
        else:
            matches = [predictions[path] == (expected[path] or "none") for path in expected]
            assert np.mean(matches) > MIN_ACCURACY
        if path := get_option(arguments, "--embeddings"):
            saved = np.load(path)
            assert set(saved["inputs"]) == expected.keys() and saved["embeddings"].std(0).any()
        if preview := get_option(arguments, "--preview"):
            with Image.open(preview) as image:
                assert np.asarray(image).std() > 0
        if review := get_option(arguments, "--review"):
            page, threshold = Path(review).read_text(), get_option(arguments, "--min-confidence")
            assert "corrected.csv" in page
            for row in read_csv(table):
                assert row["check"] or float(row["confidence"]) >= float(threshold)
                assert not row["check"] or row["input"] in page

    def check_export(self, arguments, output):
        run_dir, path = arguments
        assert path in output
        if path.endswith(".pt"):
            weights = torch.load(path).values()
            assert all(tensor.isfinite().all() for tensor in weights)
            assert sum(map(torch.numel, weights)) >= check_run(Path(run_dir))["parameters"]
        else:
            onnx.checker.check_model(model := onnx.load(path))
            metadata = {entry.key: entry.value for entry in model.metadata_props}
            assert metadata["task"] in ("classification", "ctc")
            assert set(json.loads(metadata["classes"])) >= set("0123456789")

    def check_report(self, arguments, output):
        directory = Path(arguments[0])
        if not RunDirectory(directory).is_run():
            check_comparison(directory, output)
            return
        assert str(page := directory / "report.html") in output
        assert format_main_score(check_run(directory)) in page.read_text()
        with Image.open(directory / "curves.png") as image:
            image.verify()


def format_main_score(summary):
    if "test_accuracy" in summary:
        return f"{summary['test_accuracy']:.2%}"
    return f"mae {summary['test_mae']:.4g}"


def check_python_examples(page_name, outputs):
    """`outputs` has what each of the page's unsaved `python` blocks printed."""
    match page_name, outputs:
        case "python.md", [training, in_memory, predicting, evaluating]:
            path, accuracy, loss = training.splitlines()[-1].split()
            assert float(accuracy) == check_run(Path(path))["test_accuracy"]
            assert 0 < float(loss) < math.log(10) / 2
            assert "test accuracy" in in_memory  # Its labels are random, so it cannot learn.
            prediction, probabilities = predicting.splitlines()
            digit, confidence, _ = prediction.split(maxsplit=2)
            assert digit == "7" and MIN_ACCURACY < float(confidence) <= 1
            assert re.findall(r"'(\d)':", probabilities) == list("0123456789")
            test_accuracy, scan_accuracy = map(float, evaluating.split())
            assert test_accuracy == pytest.approx(float(accuracy))
            assert scan_accuracy > MIN_ACCURACY
        case "sweeps.md", [sweep]:
            learning_rate, accuracy = sweep.splitlines()[-1].split()
            assert learning_rate == read_csv("runs/grid/results.csv")[0]["optimizer.lr"]
            assert float(accuracy) == check_run(Path("runs/grid/1"))["test_accuracy"]
        case "your-data.md", [onnx_prediction]:
            assert onnx_prediction == "[7]\n"
        case _:
            assert not outputs, f"{page_name} has a python block whose output is not checked"


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if CODE_BLOCK.search(page.read_text())],
    ids=lambda page: page.name,
)
def test_examples_give_expected_output(
    page, labels, run_command, fork_process, capsys, monkeypatch
):
    """A block whose first line names a file is saved as that file. `shell` blocks are not run."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    runner, python_outputs = ExampleRunner(run_command, fork_process, capsys, labels), []
    for language, text in CODE_BLOCK.findall(page.read_text()):
        if file_name := re.match(r"# (\w+\.\w+)\n", text):
            Path(file_name[1]).write_text(text)
            importlib.invalidate_caches()
            if language == "yaml":
                assert run_command("train", "--config", file_name[1], "--print-config")[0] == 0
        elif language == "python":
            capsys.readouterr()
            exec(text, {})
            python_outputs.append(capsys.readouterr().out)
        elif language == "sh":
            for command_line in text.splitlines():
                runner.run_command(command_line)
    check_python_examples(page.name, python_outputs)
    if page.name == "numbers.md":
        output = wait_for_exit(fork_process(sys.executable, "read.py", "amounts/20.png"))
        path, text, confidence = json.loads(output.splitlines()[-1])
        assert text == labels[path] and 0 < confidence <= 1


def test_one_cycle_example_matches_torch():
    blocks = CODE_BLOCK.findall((ROOT / "docs/extending.md").read_text())
    [source] = (text for _, text in blocks if "def one_cycle" in text)
    exec(source, namespace := {})
    optimizer = torch.optim.SGD([torch.zeros(1)])
    reference = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1, total_steps=1000)
    for step in range(999):
        expected = reference.get_last_lr()[0]
        assert namespace["one_cycle"](step / 1000) == pytest.approx(expected, abs=0.01)
        optimizer.step()
        reference.step()


def test_every_key_and_recipe_is_documented():
    page = (ROOT / "docs/configuration.md").read_text()
    rows = dict(re.findall(r"^\| `(.+?)` \|.*\| (.*) \|$", page, re.MULTILINE))
    assert rows.keys() == KEYS.keys() | find_recipes().keys()
    assert {name: rows[name] for name in KEYS} == {name: f.description for name, f in KEYS.items()}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            text = target.read_text().lower().replace("-", " ")
            assert f"# {anchor.replace('-', ' ')}\n" in text


def test_init_copies_project_and_keeps_edits(run_command, spawn_process):
    run_command("init", "é new")
    recipe = Path("é new/configs/mlp.yaml")
    recipe.write_text("epochs: 1")
    assert "kept your own" in run_command("init", "é new")[1] and recipe.read_text() == "epochs: 1"
    for name in ("train.py", "slurm/sweep.sbatch", "configs/accelerate/multi-gpu.yaml"):
        assert Path("é new", name).read_bytes() == (ROOT / name).read_bytes()
    process = spawn_process(sys.executable, "é new/train.py", "--config=mlp", "--print-config")
    assert "epochs: 1.0" in wait_for_exit(process)
