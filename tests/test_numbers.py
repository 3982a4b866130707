"""Multi-digit recognition: composed lines, training, fine-tuning and the commands."""

import base64
import csv
import io
import json
import re
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import train_in_process
from drawings import (
    IMAGE_STYLES,
    apply_illumination,
    colorize_mask,
    draw_lines,
    draw_mask,
    draw_text,
)
from helpers import (
    ROOT,
    assert_runs_identical,
    list_labels,
    load_tensors,
    start_ranks,
    wait_for_exit,
)
from PIL import Image

import digits
from digits.checkpoint.run_directory import RunDirectory
from digits.data.loading import load_dataset
from digits.data.sources.catalog import read_source
from digits.decoding import decode
from digits.errors import UserError
from digits.handwriting.synthetic.dataset import LINE_COUNTS
from digits.images.prepare import prepare
from digits.images.spec import LINE_SPEC
from digits.tasks import TextRecognition

SHORT_RUN_OVERRIDES = [
    "data.source=mnist-numbers",
    "data.limit=101",
    "batch_size=25",
    "model.channels=4,8,8,16",
]
SMALL_MODEL_OVERRIDE = "model.channels=8,32,48,64"
TEXTS = ["7", "0052", "32.47", "-3240", "2734052"]


@pytest.fixture(scope="module")
def base_run(tmp_path_factory, isolated_environment):
    """A run of a small CTC model that is accurate on clean images.

    Training from scratch gives different weights on each CPU type, often with systematic errors.
    So `init_from` is a stored checkpoint: 5 epochs of `numbers` with SMALL_MODEL_OVERRIDE and
    batch_size=64.
    """
    path = tmp_path_factory.mktemp("reader") / "run"
    initial_weights = ROOT / "tests/fixtures/small-reader.safetensors"
    overrides = [f"init_from={initial_weights}", SMALL_MODEL_OVERRIDE, "epochs=1", "data.limit=800"]
    overrides += ["optimizer.lr=0.0001", "optimizer.adam_lr=0.00001"]
    train_in_process("--config=numbers", *overrides, f"run_dir={path}", report=True)
    return path


@pytest.fixture(scope="module")
def predictor(base_run):
    return digits.load(base_run)


def write_manifest(path, texts, get_label=lambda text: text.strip()):
    """Write an image of varying scale for each of `texts`, and a CSV of labels at `path`."""
    Path(directory := Path(path).stem).mkdir()
    rows = [(f"{directory}/{index:03}.png", get_label(text)) for index, text in enumerate(texts)]
    for index, (text, (name, _)) in enumerate(zip(texts, rows, strict=True)):
        draw_text(text, 0.45 + index % 40 / 100, 3 + index % 3).save(name)
    with Path(path).open("w") as file:
        csv.writer(file).writerows([("filename", "label"), *rows])
    return path


def read_review_items(path):
    return json.loads(re.search('application/json">(.*?)</script>', Path(path).read_text())[1])[
        "items"
    ]


def make_random_texts(text_count, seed, template="{}{}{}"):
    digit_rows = np.random.RandomState(seed).choice(list("023457"), (text_count, 3))
    return [template.format(*row) for row in digit_rows]


@pytest.mark.slow
def test_composed_line_depends_only_on_index_and_seed():
    sources = read_source("mnist-numbers")
    task = TextRecognition(TextRecognition.collect_classes(sources))
    dataset = load_dataset(sources["test"], LINE_SPEC, task)
    (pixels, labels) = dataset.read(np.arange(600), 5)
    (subset_pixels, subset_labels) = dataset.read(np.array([9, 3]), 5)
    assert np.abs(subset_pixels.astype(int) - pixels[[9, 3]]).max() <= 1
    assert (subset_labels == labels[[9, 3]]).all()
    assert (dataset.read(np.arange(600), 6)[1] != labels).any(1).mean() > 0.9
    texts = task.decode_targets(labels)
    assert set("".join(texts)) == set("0123456789.,- ?") and "" in texts
    assert all(text == " ".join(text.split()) for text in texts)


@pytest.mark.slow
def test_reader_of_images_also_reads_composed_lines(base_run, run_evaluate):
    """test_docs.py trains a reader from scratch on these lines."""
    texts = make_random_texts(30, 6) + make_random_texts(30, 7, "-{}.{}{}")
    score = run_evaluate(base_run, "--data", write_manifest("set.csv", texts))
    assert score["character_error_rate"] < 0.15
    assert RunDirectory(base_run).read_summary()["test_character_error_rate"] < 0.15


def test_predict_returns_text_and_boxes(base_run, run_predict):
    write_manifest("in.csv", [*TEXTS, " "])
    *records, blank = run_predict(base_run, "in")
    assert [(r["text"], r["digit"]) for r in records] == [(text, text) for text in TEXTS]
    assert (blank["text"], blank["digit"], blank["digits"]) == ("", None, [])
    assert blank["confidence"] > 0.5 and "reason" not in blank
    width = Image.open("in/004.png").width
    for index, symbol in enumerate(records[-1]["digits"]):
        assert symbol["box"][0] < (index + 0.7) / 7.5 * width < symbol["box"][2]


@pytest.mark.parametrize("style", IMAGE_STYLES)
def test_prediction_is_invariant_to_image_style(predictor, style):
    predictions = predictor.predict([IMAGE_STYLES[style](digit) for digit in "03"])
    assert [prediction.text for prediction in predictions] == [*"03"]


@pytest.mark.slow_except("7")
@pytest.mark.parametrize("angle", [0, 7, -12])
def test_small_rotated_number_on_ruled_paper(predictor, angle):
    mask = draw_mask("273402", (2400, 1800), (1300, 500), 1.1, 6).rotate(angle, center=(1600, 550))
    ruling_lines = [[(0, y), (2400, y + 30)] for y in range(90, 1800, 170)]
    photo = apply_illumination(
        draw_lines(colorize_mask(mask, "navy"), ruling_lines, "#99b", 3),
        np.linspace(0.6, 1, 2400)[None],
    )
    prediction = predictor.predict(photo)
    assert prediction.text == "273402"
    assert prediction.digits[0].box[0] == pytest.approx(mask.getbbox()[0], abs=90)


def test_long_texts_and_wide_gaps(predictor):
    assert predictor.predict(draw_text("2734" * 100)).text == "2734" * 100
    for gap in (3, 12):
        assert predictor.predict(draw_text(f"273{' ' * gap}402")).text == "273 402"
    assert "over the limit" in predictor.predict(Image.new("L", (20_000, 40), 255)).reason


@pytest.mark.parametrize(("scale", "is_tight"), [(0.6, False), (0.2, False), (0.6, True)])
def test_two_lines_are_rejected(predictor, scale, is_tight):
    page = draw_mask("2734", (400, 300), (30, 40), 0.6, 4)
    page.paste(255, mask=draw_mask("5023", page.size, (30, 120), scale, 3))
    image = colorize_mask(page.crop(page.getbbox()) if is_tight else page)
    assert "more than one line" in predictor.predict(image).reason


def test_tiny_low_contrast_and_dark_border_images(predictor):
    dark_border_image = Image.new("RGB", (1200, 900), "#403020")
    dark_border_image.paste(
        colorize_mask(draw_mask("2734", (700, 450), (200, 150), 0.7)), (250, 200)
    )
    tiny_image, low_contrast_image = (
        colorize_mask(draw_mask("2734", (190, 190), (60, 80), 0.2, 2)),
        colorize_mask(draw_mask("2734", (500, 150), (20, 20), 1, 7), "#e1e1e1"),
    )
    predictions = predictor.predict([dark_border_image, tiny_image, low_contrast_image])
    assert [prediction.text for prediction in predictions] == ["2734"] * 3


def test_occluded_or_too_small_text_is_rejected(predictor, trained_run):
    covered = draw_text("27345")
    covered.paste("navy", (185, 18, 290, 72))
    for model in (predictor, digits.load(trained_run)):
        assert "solid patch" in model.predict(covered).reason
    photo = colorize_mask(draw_mask("27345", (4032, 3024), (900, 700), 0.24, 3))
    assert "too small" in predictor.predict(photo).reason


def test_review_thumbnail_is_cropped_to_text(base_run, run_command):
    colorize_mask(draw_mask("2734", (1200, 900), (500, 300), 0.4, 3)).save("photo.png")
    run_command("predict", base_run, "photo.png", "--pattern", "x", "--review", "r.html")
    [encoded] = re.findall(r"base64,([^\"]+)", Path("r.html").read_text())
    is_ink = np.asarray(Image.open(io.BytesIO(base64.b64decode(encoded))).convert("L")) < 128
    assert 0.3 < is_ink.any(1).mean() < 0.8 and np.ptp(np.flatnonzero(is_ink.any(0))) > 130


def test_tight_crop_distinguishes_digit_1_from_box_edge():
    def has_ink_in_top_row(mask):
        [preprocessed] = prepare(colorize_mask(mask.crop(mask.getbbox())), spec=LINE_SPEC)
        return preprocessed.pixels[0].any()

    def draw_with_bar(top, bottom):
        return draw_lines(
            draw_mask("273", (300, 120), (30, 30), 0.6, 4), [[(15, top), (15, bottom)]], 255, 4
        )

    assert not has_ink_in_top_row(draw_with_bar(29, 91)) and has_ink_in_top_row(
        draw_with_bar(17, 103)
    )


def test_full_width_comb_field_is_cropped_to_cells():
    cells = [[(x, 30), (x + 76, 30), (x + 76, 130), (x, 130), (x, 30)] for x in range(8, 610, 76)]
    image = draw_lines(colorize_mask(draw_mask("27340527", (624, 200), (8, 40), 0.8, 4)), cells)
    [preprocessed] = prepare(image, spec=LINE_SPEC)
    assert preprocessed.box[1::2] == pytest.approx((30, 130), abs=5)


def test_prediction_is_independent_of_batch(predictor):
    images = [draw_text(text) for text in (*TEXTS, "2734" * 9)]
    for image, batched in zip(images, predictor.predict(images), strict=True):
        assert predictor.predict(image).confidence == pytest.approx(batched.confidence, abs=1e-5)


def test_evaluate_matches_predict(base_run, run_evaluate, run_predict, run_command):
    write_manifest("set.csv", [*TEXTS, " "], lambda text: text.strip().replace("0052", "52"))
    score, records = run_evaluate(base_run, "--data", "set.csv"), run_predict(base_run, "set.csv")
    assert (score["accuracy"], score["character_error_rate"]) == (5 / 6, 2 / 20)
    for row in score["thresholds"]:
        assert row["accepted"] == np.mean(
            [record["confidence"] >= row["confidence"] for record in records]
        )
    write_manifest("digits_only.csv", TEXTS * 3, lambda text: re.sub(r"\D", "", text))
    assert "exact match 60.00%" in run_command("evaluate", base_run, "--data", "digits_only.csv")[1]
    assert "--ignore" in run_command.stderr
    filtered_score = run_evaluate(base_run, "--data", "digits_only.csv", "--ignore", ".-")
    assert filtered_score["accuracy"] == 1 and filtered_score["thresholds"] and score["thresholds"]
    for row in filtered_score["thresholds"]:
        confidences = [record["confidence"] for record in run_predict(base_run, "digits_only.csv")]
        assert row["accepted"] == np.mean(np.array(confidences) >= row["confidence"])


@pytest.mark.slow
def test_evaluate_and_report_match_summary(base_run, run_evaluate):
    run, score = RunDirectory(base_run), run_evaluate(base_run)
    for name in ("accuracy", "loss", "character_error_rate"):
        assert score[name] == run.read_summary()[f"test_{name}"]
    page = run.report_file.read_text()
    assert f"{score['accuracy']:.2%}" in page and "Character error rate" in page
    assert (base_run / "coverage.png").exists()


@pytest.mark.slow
def test_flagged_predictions_are_reviewed_and_finetuned_on(
    base_run, run_command, run_train, run_predict
):
    write_manifest("in.csv", [*TEXTS, *make_random_texts(30, 0)])
    Path("in/000.png").rename("in/<b>.png")
    Path("out").mkdir()
    confidences = sorted(record["confidence"] for record in run_predict(base_run, "in"))
    check_arguments = [
        "--min-confidence",
        (confidences[2] + confidences[3]) / 2,
        "--pattern",
        r"\d{3,}",
    ]
    status, _ = run_command(
        "predict", base_run, "in", *check_arguments, "--csv", "out/a.csv", "--review", "r.html"
    )
    rows = list(csv.DictReader(Path("out/a.csv").read_text().splitlines()))
    assert status == 0 and sum("confidence" in row["check"] for row in rows) == 3
    assert {row["digit"] for row in rows if "pattern" in row["check"]} == {"7", "32.47", "-3240"}
    page = Path("r.html").read_text()
    displayed_confidences = [item["confidence"] for item in read_review_items("r.html")]
    assert displayed_confidences == sorted(displayed_confidences) and len(
        displayed_confidences
    ) == sum(bool(row["check"]) for row in rows)
    assert "<b>" not in page and page.count("data:image/jpeg") == len(displayed_confidences)

    assert list_labels(read_source("out/a.csv")["train"]) == [row["digit"] for row in rows]
    run = run_train(f"init_from={base_run}", "data.source=out/a.csv", "epochs=1", config="finetune")
    assert run.read_summary()["finished"]


@pytest.mark.slow
def test_finetune_adds_symbol_and_keeps_existing_symbols(base_run, run_train, run_evaluate):
    write_manifest("train.csv", make_random_texts(60, 1, "0{}+{}{}") + [" "] * 3)
    write_manifest("test.csv", make_random_texts(20, 2, "0{}+{}{}"))
    run = run_train(
        f"init_from={base_run}", "data.source=.", "epochs=40", "batch_size=32", config="finetune"
    )
    finetuned = digits.load(run.path)
    assert finetuned.classes == [*digits.load(base_run).classes, "+"]
    assert run.read_summary()["test_accuracy"] >= 0.9
    assert finetuned.predict(draw_text("32.47")).text == "32.47"


@pytest.mark.slow
def test_finetune_accepts_composed_lines(base_run, run_train):
    run = run_train(
        f"init_from={base_run}", *SHORT_RUN_OVERRIDES[:3], "epochs=1", config="finetune"
    )
    assert run.read_summary()["finished"] and run.read_config()["data"]["rehearse"] is None


@pytest.mark.slow
def test_finetune_learns_to_omit_unlabeled_symbols(base_run, run_train, capsys):
    write_manifest(
        "amounts.csv",
        make_random_texts(40, 3, "{}.{}{}") + ["273."] * 5,
        lambda text: text.replace(".", ""),
    )
    run = run_train(
        f"init_from={base_run}", "data.source=amounts.csv", "epochs=3", config="finetune"
    )
    assert "labels never do" in capsys.readouterr().err
    assert digits.load(run.path).predict(draw_text("32.47")).text == "3247"


@pytest.mark.parametrize(
    ("label", "message"),
    [
        ("1.23457E+11", "line 2: a spreadsheet has rounded"),
        ("#N/A", "line 2: the label is missing"),
        ("7" * 60, "too narrow"),
    ],
)
def test_invalid_labels_are_rejected(base_run, run_train, label, message):
    write_manifest("test.csv", ["27"])
    write_manifest("train.csv", ["73", "52"], lambda text: label if text == "73" else text)
    with pytest.raises(UserError, match=message):
        run_train(f"init_from={base_run}", "data.source=.", config="finetune")


@pytest.mark.slow
@pytest.mark.slow_except("<lambda>-lost their zeros")
@pytest.mark.parametrize(
    ("corrupt_label", "message"),
    [
        (lambda text: text.lstrip("0"), "lost their zeros"),
        (lambda text: text if "7" in text else "", "are empty"),
        (lambda text: f"{text}.00", "gained a .0"),
        (lambda text: "9", "do not belong"),
    ],
)
def test_corrupted_labels_are_rejected_unless_check_is_disabled(
    base_run, run_train, corrupt_label, message
):
    overrides = [
        f"init_from={base_run}",
        f"data.source={write_manifest('labels.csv', make_random_texts(40, 5), corrupt_label)}",
    ]
    with pytest.raises(UserError, match=message):
        run_train(*overrides, config="finetune")
    assert run_train(
        *overrides, "data.check_labels=no", "epochs=1", config="finetune"
    ).read_summary()["finished"]


@pytest.mark.parametrize("row_offset", [0, 1])
def test_shifted_labels_are_rejected_with_few_confident_predictions(
    base_run, run_train, monkeypatch, row_offset
):
    def decode_with_low_confidence(*arguments):
        predictions = decode(*arguments)
        return predictions[:10] + [
            prediction._replace(confidence=0.1) for prediction in predictions[10:]
        ]

    monkeypatch.setattr("digits.tasks.ctc.decode", decode_with_low_confidence)
    texts = make_random_texts(30, 5)
    labels = iter(np.roll(texts, row_offset))
    write_manifest("labels.csv", texts, lambda _: next(labels))
    overrides = [f"init_from={base_run}", "data.source=labels.csv", "stop_at_step=0"]
    with pytest.raises(UserError, match="do not belong") if row_offset else nullcontext():
        run_train(*overrides, config="finetune")


def test_unknown_label_symbols_count_as_errors_unless_ignored(base_run, run_evaluate):
    write_manifest("set.csv", ["273", "402"], lambda text: f"${text}" if text[0] == "2" else text)
    assert run_evaluate(base_run, "--data", "set.csv")["accuracy"] == 0.5
    assert run_evaluate(base_run, "--data", "set.csv", "--ignore", "$")["accuracy"] == 1


def test_ignore_applies_to_labels_and_predictions(base_run, run_evaluate):
    write_manifest("wide_gap.csv", ["273" + " " * 12 + "402"])
    assert run_evaluate(base_run, "--data", "wide_gap.csv", "--ignore", " ")["accuracy"] == 1
    write_manifest("sign.csv", ["273"], lambda text: f"$ {text}")
    assert run_evaluate(base_run, "--data", "sign.csv", "--ignore", "$")["accuracy"] == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "input,digit,confidence,reason\na.png,12,50,0.61,\n",
            "put a label with a comma in quotes",
        ),
        ("input,digit,confidence,reason\na.png,,,unreadable: damaged\n", "or delete its row"),
        ("filename,label\na.png,0052\na.png,52\n", "was labelled 0052 above"),
        ("input,digit,confidence,reason,Correct\na.png,9,0.5,,7\n", "name one `label`"),
        ("".join(f"{n}.png,{n}234567890123450\n" for n in range(1, 6)), "after the 15th"),
    ],
)
def test_ambiguous_label_table_is_rejected(text, message):
    Path("table.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        list_labels(read_source("table.csv")["train"])


def test_predictions_csv_is_valid_train_csv(base_run, run_command):
    write_manifest("test.csv", ["273"])
    draw_text("402").save(name := "at 1.00\u202fPM.png")
    run_command(
        "predict", base_run, name, "--csv", "train.csv", "--pattern", "x", "--review", "r.html"
    )
    assert read_review_items("r.html")[0]["cells"][0] == name
    assert {split: list_labels(source) for split, source in read_source(".").items()} == {
        "train": ["402"],
        "test": ["273"],
    }


@pytest.mark.parametrize(
    "reformat",
    [str, lambda text: "\ufeff" + text.replace("\n", "\r\n"), lambda text: text.replace(",", ";")],
    ids=["unchanged", "excel", "semicolons"],
)
def test_edited_predictions_csv_is_backed_up(base_run, run_command, reformat):
    write_manifest("in.csv", ["273"])
    for _ in range(2):
        run_command("predict", base_run, "in", "--csv", "a.csv")
    assert not Path("a-edited-1.csv").exists()
    corrected = reformat(Path("a.csv").read_text().replace("273", "278")).encode()
    Path("a.csv").write_bytes(corrected)
    run_command("predict", base_run, "in", "--csv", "a.csv")
    assert Path("a-edited-1.csv").read_bytes() == corrected


@pytest.mark.parametrize(
    ("config", "override", "message"),
    [
        ("numbers", "augment.flip=yes", "augment.flip does nothing with model.name=reader"),
        ("mlp", "epochs=1", "--config numbers"),
    ],
)
def test_settings_for_other_task_are_rejected(run_train, config, override, message):
    with pytest.raises(UserError, match=message):
        run_train("data.source=mnist-numbers", override, config=config)


@pytest.mark.slow
@pytest.mark.parametrize("is_finetuning", [False, True])
def test_resume_is_exact(base_run, run_train, monkeypatch, is_finetuning):
    if not is_finetuning:
        monkeypatch.setitem(LINE_COUNTS, "test", 100)
    finetune_overrides = [
        f"init_from={base_run}",
        f"data.source={write_manifest('labels.csv', make_random_texts(50, 4))}",
        "batch_size=16",
    ]
    overrides = [
        *(finetune_overrides if is_finetuning else SHORT_RUN_OVERRIDES),
        "epochs=3",
        "data.validation=0.02",
    ]
    config = "finetune" if is_finetuning else "numbers"
    for step in (2, 7, 99):
        run = run_train(*overrides, f"stop_at_step={step}", config=config)
    assert_runs_identical(run, run_train(*overrides, config=config, name="uninterrupted"))


@pytest.mark.slow
def test_three_processes_match_single_process(run_train, fork_process, write_plugin):
    """Uses a custom model without batch norm, whose statistics are per rank on a CPU."""
    write_plugin(
        "columns",
        """
        from torch import nn

        class Net(nn.Conv2d):
            def __init__(self, classes):
                super().__init__(1, classes, (32, 12), 4, (0, 4))

            def forward(self, images):
                return super().forward(images)[:, :, 0].mT
        """,
    )
    overrides = [
        *SHORT_RUN_OVERRIDES[:3],
        "epochs=2",
        "model.name=columns:Net",
        "model.task=ctc",
        "precision=fp32",
    ]
    overrides += ["optimizer.name=sgd", "optimizer.lr=0.001"]
    wait_for_exit(*start_ranks(fork_process, 3, "--config=numbers", *overrides, "run_dir=three"))
    distributed, single = RunDirectory(Path("three")), run_train(*overrides, config="numbers")
    torch.testing.assert_close(load_tensors(distributed), load_tensors(single), rtol=0, atol=1e-4)
    assert distributed.read_summary()["test_loss"] == pytest.approx(
        single.read_summary()["test_loss"], rel=1e-4
    )


@pytest.mark.slow
def test_ensemble_averages_text_probabilities(base_run, predictor, run_train):
    other = run_train(*SHORT_RUN_OVERRIDES, "epochs=1", config="numbers").path
    single, ensemble = (
        model.predict(draw_text("273402")) for model in (predictor, digits.load(base_run, other))
    )
    assert (ensemble.text, ensemble.confidence) == (
        single.text,
        pytest.approx(single.confidence / 2, abs=1e-3),
    )


@pytest.mark.slow
def test_documented_onnx_script_matches_predict_without_torch(base_run, run_command, run_predict):
    write_manifest("in.csv", [*TEXTS, " ", "2734" * 9])
    run_command("export", base_run, "numbers.onnx")
    script = re.search(r"# read.py\n(.*?)```", (ROOT / "docs/numbers.md").read_text(), re.DOTALL)[1]
    blocked_modules = [
        "torch",
        "accelerate",
        "yaml",
        "rich",
        "jinja2",
        "safetensors",
        "matplotlib",
        "psutil",
    ]
    blocking_script = f"import sys; sys.modules.update(dict.fromkeys({blocked_modules}))\n{script}"
    files = sorted(map(str, Path("in").iterdir()))
    output = subprocess.check_output([sys.executable, "-c", blocking_script, *files], text=True)
    for output_line, record in zip(output.splitlines(), run_predict(base_run, "in"), strict=True):
        assert json.loads(output_line) == [
            record["input"],
            record["text"],
            pytest.approx(record["confidence"], abs=1e-3),
        ]


def test_format_supplies_a_missing_point_and_doubts_other_ink(base_run, run_predict):
    write_manifest("in.csv", ["3247", "32.47", "2734052"])
    *fitting, other = run_predict(base_run, "in", "--format", r"\d\d\.\d\d")
    for record in fitting:
        assert record["text"] == "32.47" and record["confidence"] > 0.5
        assert [symbol["digit"] for symbol in record["digits"]] == list("32.47")
    assert other["confidence"] < 0.01
