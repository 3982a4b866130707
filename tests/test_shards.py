"""Parquet and tar shards."""

import gzip
import io
import json
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from helpers import (
    assert_runs_identical,
    list_classes,
    list_labels,
    load_tensors,
    make_color_images,
    read_splits,
    start_ranks,
    wait_for_exit,
)
from PIL import Image

from digits.checkpoint.run_directory import RunDirectory
from digits.config.schema import Data
from digits.data.sources.catalog import read_source
from digits.errors import UserError
from digits.images.spec import InputSpec

SPEC = InputSpec(prepare="resize", channels=3, height=20, width=36)


def encode_png(pixels):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def write_parquet(path, data, labels=None, **columns):
    images = [{"bytes": encode_png(pixels), "path": None} for pixels in data.pixels]
    features = {"label": {"_type": "ClassLabel", "names": data.classes}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    labels = data.labels if labels is None else labels
    Path(path).parent.mkdir(exist_ok=True, parents=True)
    table = pa.table({"image": images, "label": labels, **columns}, metadata=metadata)
    pq.write_table(table, path, row_group_size=45)


def write_tar(path, data, field="cls"):
    Path(path).parent.mkdir(exist_ok=True, parents=True)
    with tarfile.open(path, "w") as archive:
        for index, (pixels, name) in enumerate(zip(data.pixels, data.label_names, strict=True)):
            text = (
                json.dumps({"label": name, "patient_id": index // 2}) if field == "json" else name
            )
            for suffix, content in ((field, f"{text}\n".encode()), ("png", encode_png(pixels))):
                member = tarfile.TarInfo(f"./s{index}.{suffix}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))


WRITERS = {"parquet": write_parquet, "tar": write_tar}


@pytest.fixture(params=WRITERS)
def suffix(request):
    data, write = make_color_images(130), WRITERS[request.param]
    for name, rows in [
        ("train-000", slice(100)),
        ("train-001", slice(100, 112)),
        ("val-000", slice(112, None)),
    ]:
        write(f"data/shards/{name}.{request.param}", data[rows])
    return request.param


@pytest.mark.parametrize("source", ["data", "data/shards/*.{}"])
def test_shards_give_their_images_and_splits(suffix, source):
    data, splits = make_color_images(130), read_splits(source.format(suffix), SPEC)
    for name, expected in ("train", data[:112]), ("validation", data[112:]):
        np.testing.assert_array_equal(splits[name].pixels, expected.pixels)
        assert splits[name].label_names == expected.label_names
    [source] = read_source(f"data/shards/train-{{000..001}}.{suffix}").values()
    for row in (99, 3, 105, 46, 44):
        assert source.read_image(row) == encode_png(data.pixels[row])
    with pytest.raises(UserError, match=r"no shard called .*train-002"):
        read_source(f"data/shards/train-{{000..002}}.{suffix}")


@pytest.mark.slow
def test_shards_resume_on_another_world_size(suffix, run_train, fork_process, run_predict):
    arguments = ["data.source=data", "data.prepare=crop", "data.size=12", "batch_size=12"]
    arguments += ["augment={flip: yes, mixup: 1, cutmix: 1}", "epochs=2"]
    expected = run_train(*arguments, name="whole")
    run_train(*arguments, "stop_at_step=13", "data.workers=0")
    assert_runs_identical(run_train(*arguments), expected)
    run_train(*arguments, "stop_at_step=3", name="moved")
    wait_for_exit(*start_ranks(fork_process, 2, "--config=mlp", *arguments, "run_dir=moved"))
    actual = load_tensors(RunDirectory(Path("moved")))
    torch.testing.assert_close(actual, load_tensors(expected), atol=1e-5, rtol=0)
    predictions = run_predict(expected.path, f"data/shards/val-000.{suffix}")
    labels = make_color_images(130)[112:].label_names
    accuracy = np.mean([p["text"] == label for p, label in zip(predictions, labels, strict=True)])
    assert accuracy == expected.read_summary()["val_accuracy"]


def test_class_label_order_columns_and_unlabelled_test_split(capsys):
    data = make_color_images(6)
    write_parquet("data/train.parquet", data, patient_id=[1, 1, 2, 2, 3, None])
    write_parquet("data/test.parquet", data, [-1] * 6)
    [source] = read_source("data").values()
    assert list_classes(source) == ["red", "green", "blue"]
    assert source.extra_columns == {"patient_id": ["1", "1", "2", "2", "3", ""]}
    assert "they have no labels" in capsys.readouterr().err


def test_json_member_gives_columns():
    write_tar("a.tar", data := make_color_images(4), "json")
    assert list_labels(read_source("a.tar")["train"]) == data.label_names
    [source] = read_source(Data(source="a.tar", label_column="patient_id")).values()
    assert list_labels(source) == list("0011")


@pytest.mark.parametrize(
    ("labels", "message"), [([0, -1, 1], ":2: the label is missing"), ([0, 1, 3], "has 3 names")]
)
def test_invalid_class_label(labels, message):
    write_parquet("a.parquet", make_color_images(3), labels)
    with pytest.raises(UserError, match=message):
        read_source("a.parquet")


def test_truncated_shard_is_refused(suffix):
    path = Path(f"data/shards/train-000.{suffix}")
    path.write_bytes(path.read_bytes()[: 8 * 1024])
    with pytest.raises(UserError, match=path.name):
        read_source("data")


def test_rewritten_shard_is_read_again(suffix):
    read_splits("data", SPEC)
    WRITERS[suffix](f"data/shards/val-000.{suffix}", data := make_color_images(18, seed=1))
    np.testing.assert_array_equal(read_splits("data", SPEC)["validation"].pixels, data.pixels)


def test_stray_archive_does_not_displace_other_data(run_train, run_predict):
    write_tar("data/backup.tar", data := make_color_images(30))
    np.savez("data/train.npz", x=data.pixels[:20], y=data.labels[:20])
    assert len(read_source("data")["train"]) == 20
    paths = data[:2].save("data")
    run = run_train("data.source=data/train.npz", "epochs=1")
    assert {each["input"] for each in run_predict(run.path, "data")} == set(map(str, paths))


def test_shards_that_would_lose_samples_or_double_classes_are_refused():
    write_tar("tar/train-0.tar", data := make_color_images(3))
    content = Path("tar/train-0.tar").read_bytes()
    Path("tar/train-1.tar.gz").write_bytes(gzip.compress(content))
    Path("joined.tar").write_bytes(2 * content)
    write_parquet("parquet/0.parquet", data)
    pq.write_table(
        pq.read_table("parquet/0.parquet").replace_schema_metadata(), "parquet/1.parquet"
    )
    messages = {"tar": "uncompressed", "joined.tar": "after its end", "parquet": "lacks the class"}
    for source, message in messages.items():
        with pytest.raises(UserError, match=message):
            read_source(source)
