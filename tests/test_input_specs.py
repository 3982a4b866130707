"""Non-MNIST images: training, evaluation, prediction and export all follow the input spec."""

import json
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from helpers import LabeledImages, load_tensors, make_color_images, read_splits, save_scans
from PIL import Image
from safetensors.torch import save_file

import digits
from digits.checkpoint.file import open_model
from digits.errors import UserError
from digits.images.prepare import prepare
from digits.images.spec import InputSpec

FASHION_MNIST_DIRECTORY = Path("/usr/share/datasets/fashion-mnist")
SMALL_MODEL_OVERRIDES = ["model.convs=[{channels: 8, stride: 2}]", "batch_size=16", "epochs=4"]


def load_input_spec(run):
    return open_model(run.path).metadata.input_spec


def save_npz(train, test, name="data.npz"):
    np.savez(
        name,
        x_train=train.pixels,
        y_train=train.label_names,
        x_test=test.pixels,
        y_test=test.label_names,
    )
    return f"data.source={name}"


def assert_predictions_match_test_pass(run, test, run_evaluate, run_predict):
    """Check that `evaluate`, `predict` and the Python API reproduce the run's confusion matrix."""
    files, model = test.save("test_copy"), digits.load(run.path)
    np.save("test_copy.npy", test.pixels)
    expected = run.read_report_data().confusion
    assert run_evaluate(run.path)["confusion"] == expected.tolist()
    assert run_evaluate(run.path, "--data", "test_copy")["confusion"] == expected.tolist()
    for predictions in (
        [record["text"] for record in run_predict(run.path, *files)],
        [record["text"] for record in run_predict(run.path, "test_copy.npy")],
        [reading.text for reading in model.predict(test.pixels)],
        [model.predict(image).text for image in test.pixels],
    ):
        confusion = np.zeros_like(expected)
        for label, prediction in zip(test.label_names, predictions, strict=True):
            confusion[model.classes.index(label), model.classes.index(prediction)] += 1
        np.testing.assert_array_equal(confusion, expected)


@pytest.mark.slow
@pytest.mark.parametrize("source_format", ["directory", "arrays"])
def test_colour_images_keep_channels_and_shape(
    run_train, source_format, capsys, run_evaluate, run_predict
):
    data, test = make_color_images(120), make_color_images(30, seed=1)
    data.save("photos/train"), test.save("photos/test")
    source = "data.source=photos" if source_format == "directory" else save_npz(data, test)
    overrides = [*SMALL_MODEL_OVERRIDES, "label_smoothing=0"]  # So that none is held out.
    run = run_train(source, *overrides, config="fast", report=True)
    assert "3 x 20 x 36, colour, plain resize" in capsys.readouterr().out
    assert run.read_summary()["test_accuracy"] == 1
    assert load_input_spec(run).mean == pytest.approx(data.pixels.mean((0, 1, 2)) / 255, abs=1e-3)
    assert load_input_spec(run).std == pytest.approx(data.pixels.std((0, 1, 2)) / 255, abs=1e-3)
    report_images = run.read_report_data().images
    assert sorted(each.tobytes() for each in report_images) == sorted(
        x.tobytes() for x in test.pixels
    )
    assert_predictions_match_test_pass(run, test, run_evaluate, run_predict)
    tensor = torch.from_numpy(test.pixels[0]).permute(2, 0, 1) / 255
    assert digits.load(run.path).predict(tensor).digit == "red"


@pytest.mark.slow
@pytest.mark.skipif(
    not FASHION_MNIST_DIRECTORY.exists(), reason="needs Debian's dataset-fashion-mnist"
)
def test_fashion_mnist_is_not_detected_as_handwriting(run_train, run_evaluate, run_predict):
    splits = read_splits(FASHION_MNIST_DIRECTORY, InputSpec(prepare="resize"))
    run = run_train(save_npz(splits["train"][:1000], splits["test"][:100]))
    assert load_input_spec(run).prepare == "resize" and run.read_summary()["test_accuracy"] > 0.6
    assert_predictions_match_test_pass(run, splits["test"][:100], run_evaluate, run_predict)


@pytest.mark.slow
def test_native_frame_is_preserved(run_train, mnist, run_evaluate, run_predict):
    data = mnist[0][:700]
    shifted = LabeledImages(
        255 - np.pad(data.pixels, [(0, 0), (0, 4), (9, 0)]), data.labels, data.classes
    )
    run = run_train(save_npz(shifted[:600], shifted[600:]))
    assert str(load_input_spec(run)) == (
        "1 x 32 x 37, grey, handwriting (ink), framed as its training arrays were, inverted"
    )
    assert_predictions_match_test_pass(run, shifted[600:], run_evaluate, run_predict)
    LabeledImages(data.pixels.repeat(2, 1).repeat(2, 2), data.labels, data.classes)[600:].save(
        "larger"
    )
    accuracy = run_evaluate(run.path, "--data", "larger")["accuracy"]
    assert accuracy > run.read_summary()["test_accuracy"] - 0.1


def test_polarity_is_shared_across_splits(run_train):
    rng, labels = np.random.RandomState(0), np.arange(200) % 2
    pixels = rng.randint(110, 140, (200, 28, 28), np.uint8)
    pixels[:, 9:19, 9:19] = 255 * labels[:, None, None]
    pixels[150:, ::27, ::27] += 10  # Raise the test split's corners just above mid-grey.
    data = LabeledImages(pixels, labels, ["dark", "light"])
    assert run_train(save_npz(data[:150], data[150:])).read_summary()["test_accuracy"] == 1


@pytest.mark.slow
def test_scans_use_ink_unless_colour_encodes_label(run_train, mnist):
    save_scans(mnist[0][:60], "scans")
    assert load_input_spec(run_train("data.source=scans", "epochs=1")).is_mnist_form
    ink, labels = mnist[0].pixels[:60, ..., None], np.arange(60) % 2
    coloured_ink = LabeledImages(
        255 - ink * np.array([[0, 1, 1], [1, 1, 0]], np.uint8)[labels, None, None],
        labels,
        ["red", "blue"],
    )
    coloured_ink.save("coloured_ink")
    assert load_input_spec(run_train("data.source=coloured_ink", "epochs=1", name="b")).shape == (
        3,
        28,
        28,
    )


@pytest.mark.slow
@pytest.mark.parametrize("label_feature", ["count", "position", "polarity", "blank"])
def test_resize_is_used_if_ink_discards_label(run_train, mnist, run_predict, label_feature):
    digit, labels = mnist[0].pixels[mnist[0].labels == 0][:40], np.arange(40) % 2
    left = np.pad(digit, [(0, 0), (6, 6), (4, 40)])
    other = {
        "count": left | left[..., ::-1],
        "position": left[..., ::-1],
        "polarity": ~left,
        "blank": 0 * left,
    }[label_feature]
    files = LabeledImages(~np.where(labels[:, None, None], other, left), labels, ["1", "2"]).save(
        "strokes"
    )
    run = run_train("data.source=strokes", "epochs=60", config="mlp-deep-sgd")
    assert load_input_spec(run).prepare == "resize"
    assert [record["digit"] for record in run_predict(run.path, *files[:4])] == [1, 2, 1, 2]


def test_multi_character_classes_disable_segmentation(run_train, mnist):
    pairs = np.concatenate([mnist[0].pixels[:30], mnist[0].pixels[30:60]], 2)
    files = LabeledImages(pairs, np.arange(30) % 2, ["yes", "no"]).save("words")
    model = digits.load(run_train("data.source=words", "data.prepare=ink", "epochs=1").path)
    assert {reading.text for reading in model.predict(files)} <= {"yes", "no"}


def test_disjoint_split_labels_are_rejected(run_train):
    make_color_images(9).save("data/train"), make_color_images(9).save("data/test", "012")
    with pytest.raises(UserError, match=r"no label of .*test is among"):
        run_train("data.source=data")


@pytest.mark.slow
def test_onnx_matches_predictor_on_mixed_sizes(run_train, run_command, run_predict):
    onnxruntime = pytest.importorskip("onnxruntime")
    files = make_color_images(60, (90, 120)).save("photos")
    for index, file in enumerate(files):
        Image.open(file).resize((200 + index, 150)).save(file)
    run = run_train("data.source=photos", *SMALL_MODEL_OVERRIDES, "model.mirror=yes", config="fast")
    assert load_input_spec(run).shape == (3, 42, 64)
    run_command("export", run.path, "model.onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    spec = InputSpec.model_validate_json(session.get_modelmeta().custom_metadata_map["input_spec"])
    [logits] = session.run(
        None, {"images": np.stack([prepare(f, spec=spec)[0].input for f in files])}
    )
    expected = np.stack([each.probabilities for each in digits.load(run.path).predict(files)])
    np.testing.assert_allclose(torch.from_numpy(logits).softmax(1), expected, atol=1e-4)
    [digit] = json.loads(run_command("predict", run.path, files[0], "--probabilities")[1])["digits"]
    assert digit["probabilities"] == pytest.approx(
        dict(zip(["blue", "green", "red"], expected[0], strict=True)), abs=1e-5
    )


def test_16_bit_images_keep_brightness(run_train):
    labels = np.arange(40) % 2
    LabeledImages(
        np.full((40, 8, 8), 1000, np.uint16) * (1 + 2 * labels[:, None, None]).astype(np.uint16)
        + np.arange(40, dtype=np.uint16)[:, None, None],
        labels,
        ["dim", "bright"],
    ).save("uint16")
    model = digits.load(run_train("data.source=uint16", "epochs=1").path)
    intensities = [
        model.predict(f"uint16/{name}.png").digits[0].pixels[0, 0]
        for name in ("dim/0000", "bright/0001")
    ]
    assert intensities == [round(1000 / 4095 * 255), round(3001 / 4095 * 255)]


@pytest.mark.slow
@pytest.mark.slow_except("test_resnet.r160_in1k")
@pytest.mark.parametrize("name", ["test_resnet.r160_in1k", "test_vit.r160_in1k"])
def test_timm_run_stores_pretrained_weights_and_statistics(run_train, monkeypatch, name):
    pretrained = timm.create_model(name)
    save_file(pretrained.state_dict(), "hub.safetensors")
    make_color_images(30).save("photos")
    overrides = [
        "data.source=photos",
        f"model.name={name}",
        "epochs=2",
        "stages=[{epochs: 1, freeze: body}, {}]",
    ]
    with monkeypatch.context() as patch:
        patch.setattr(
            "huggingface_hub.try_to_load_from_cache",
            lambda repository, _: {f"timm/{name}": "hub.safetensors"}[repository],
        )
        run = run_train(*overrides, "stop_at_step=1")
    parameter_name, weights = next(iter(pretrained.named_parameters()))
    assert torch.equal(load_tensors(run)[f"model.network.{parameter_name}"], weights)
    assert load_input_spec(run).mean == pretrained.pretrained_cfg["mean"]
    Path("hub.safetensors").unlink()
    assert not torch.equal(
        load_tensors(run_train(*overrides))[f"model.network.{parameter_name}"], weights
    )
    assert digits.load(run.path).predict("photos/red/0000.png").probabilities.shape == (3,)


def test_input_spec_mismatch_rejects_finetuning_and_ensembling(run_train, trained_run):
    make_color_images(30).save("photos")
    with pytest.raises(UserError, match="takes grey images"):
        run_train(f"init_from={trained_run}", "data.source=photos", config="finetune")
    with pytest.raises(UserError, match="ensemble members need identical inputs"):
        digits.load(trained_run, run_train("data.size=14", "epochs=1").path)
