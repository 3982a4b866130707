"""Split assignment, train/test overlap, and fine-tuning."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import make_color_images, read_dataset, save_scans

from digits.config.schema import Data
from digits.data.sources.catalog import read_source
from digits.data.split_rules import plan_split
from digits.data.splits import load_splits
from digits.errors import UserError
from digits.images.spec import InputSpec
from digits.tasks import Classification


def load_split_contents(data, **settings):
    np.savez("data.npz", x=data.pixels, y=data.labels)
    config = Data(source="data.npz", **settings)
    task = Classification(data.classes)
    sources = read_source(config)
    rule = plan_split(sources, config, task.label_rules, by_content=True, calibrates=False)
    splits = load_splits(sources, InputSpec(), task, rule, config.limit)
    datasets = (split.dataset for split in splits.to_dict().values())
    return [{image.tobytes() for image in read_dataset(dataset).pixels} for dataset in datasets]


def test_split_assignment_depends_on_image_content(mnist):
    before = load_split_contents(mnist[0][:2000], validation=0.2)
    assert list(map(len, before)) == pytest.approx([1440, 360, 200], rel=0.15)
    assert len(set.union(*before)) == 2000
    extended_indices = np.random.RandomState(0).permutation([*range(2050), *range(100)])
    after = load_split_contents(mnist[0][extended_indices], validation=0.2)
    assert all(old <= new for old, new in zip(before, after, strict=True))
    assert sum(map(len, after)) == 2050  # Duplicates are in the same split as their originals.
    limited = load_split_contents(mnist[0][:2000], validation=0.2, limit=100)
    assert len(limited[0]) == 100 and limited[1:] == before[1:]
    assert load_split_contents(mnist[0][:2000], validation=0.2, seed=1)[2] != before[2]


def test_source_validation_split_is_used(run_train, capsys):
    for seed, split in enumerate(("train", "val", "test")):
        make_color_images(12 - 3 * seed, seed=seed).save(f"data/{split}")
    assert "best_val_accuracy" in run_train("data.source=data", "patience=9").read_summary()
    assert f"9 validation: {Path('data/val').absolute()}" in capsys.readouterr().out


@pytest.mark.slow
def test_train_test_overlap_is_counted_by_content(
    run_train, mnist, run_evaluate, run_command, capsys
):
    mnist[0][:100].save("data/train")
    mnist[0][90:130].save("data/test", suffix="bmp")
    run = run_train("data.source=data")
    assert "10 test images are also training images" in capsys.readouterr().err
    assert run.read_summary()["test_seen_in_training"] == 10
    shutil.rmtree("data")
    np.savez("other.npz", x=mnist[0].pixels[70:200], y=mnist[0].labels[70:200])
    finetuned = run_train(
        f"init_from={run.path}", "data.source=mnist", "data.limit=1", name="tuned"
    )
    for model in (run, finetuned):
        assert run_evaluate(model.path, "--data", "other.npz")["seen_in_training"] == 30
        assert "trained on 30 of these 130" in run_command.stderr


@pytest.mark.slow
def test_finetune_on_class_subset_keeps_other_classes(trained_run, run_train, mnist, run_evaluate):
    data = mnist[1][-500:]
    save_scans(data[np.isin(data.labels, (1, 7))], "custom")
    # One image per class is too few to prevent forgetting without rehearsal.
    save_scans(data[np.unique(data.labels, return_index=True)[1]], "custom")
    overrides = [f"init_from={trained_run}", "data.source=custom", "epochs=4"]
    run_train(*overrides, "stop_at_step=3", config="finetune")
    run = run_train(*overrides, config="finetune")
    assert run_evaluate(run.path, "--data", "mnist")["accuracy"] > 0.97


@pytest.mark.slow
def test_rehearsal_requires_source_and_uses_only_training_split(run_train, run_evaluate):
    (data := make_color_images(300)).save("all")
    make_color_images(30, seed=1)[np.arange(30) % 3 < 2].save("subset")
    base_run = run_train("data.source=all", "data.seed=1", "epochs=1", name="base")
    overrides = [f"init_from={base_run.path}", "data.source=subset", "epochs=1"]
    shutil.move("all", "moved")
    with pytest.raises(UserError, match="few or no blue"):
        run_train(*overrides)
    assert run_evaluate(run_train(*overrides, "data.rehearse=none", name="b").path)["classes"] == [
        "green",
        "red",
    ]
    run = run_train(*overrides, "data.rehearse=moved")
    seen_count = run_evaluate(run.path, "--data", "moved")["seen_in_training"]
    assert seen_count == len(data) - base_run.read_summary()["test_count"]
    shutil.rmtree("moved")
    assert run_evaluate(run.path)["classes"] == ["blue", "green", "red"]


@pytest.mark.slow
def test_rehearsal_uses_origin_label_column(run_train, run_evaluate):
    make_color_images(300).save("all")
    make_color_images(30, seed=1)[np.arange(30) % 3 < 2].save("subset")
    rows = [f"{path},other,{path.parent.name}" for path in sorted(Path("all").glob("*/*"))]
    Path("all.csv").write_text("\n".join(["filename,label,color", *rows]))
    base_run = run_train("data.source=all.csv", "data.label_column=color", name="base")
    run = run_train(f"init_from={base_run.path}", "data.source=subset", "epochs=3")
    results = run_evaluate(run.path, "--data", "all")
    assert results["classes"] == ["blue", "green", "red"] and results["accuracy"] > 0.95
    with pytest.raises(UserError, match=r"trained with data\.label_column=color"):
        run_train(f"init_from={base_run.path}", "data.source=all.csv", name="other")


@pytest.mark.slow
def test_finetune_on_new_classes_with_dropout(trained_run, run_train, mnist, run_evaluate, capsys):
    mnist[0][:300].save("custom", ["even", "odd"] * 5)
    run = run_train(
        f"init_from={trained_run}",
        "data.source=custom",
        "epochs=8",
        "model.dropout=0.1",
        config="finetune",
    )
    assert "test: held out" in capsys.readouterr().out
    score = run_evaluate(run.path)
    assert score["classes"] == ["even", "odd"]
    assert score["accuracy"] == run.read_summary()["test_accuracy"] > 0.9
    with pytest.raises(UserError, match="the model knows only even, odd"):
        run_evaluate(run.path, "--data", "mnist")


@pytest.mark.slow
def test_finetune_with_negligible_lr_preserves_loss(run_train):
    base_run = run_train(config="lenet", name="base")
    overrides = ["optimizer.lr=1e-9", "optimizer.adam_lr=1e-9", "label_smoothing=0", "epochs=1"]
    finetuned = run_train(
        f"init_from={base_run.path}", *overrides, "model.dropout=0.5", config="finetune"
    )
    assert finetuned.read_summary()["test_loss"] == pytest.approx(
        base_run.read_summary()["test_loss"], rel=1e-4
    )
