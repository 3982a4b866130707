"""Commands overwrite no user files, and print no control characters from user data."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import make_color_images, snapshot_files

import digits
from digits.errors import UserError
from digits.outputs import write_output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("predict run --csv scans/7/0000.png scans/2/0001.png", "should end in"),
        ("predict run --preview scans/7/0000.png scans/2/0001.png", "is not a preview"),
        ("predict run scans --preview scans/7/0000.png", "is among the inputs"),
        ("predict run scans --preview run/curves.png", "is not a preview"),
        ("predict run scans --csv CHECKPOINT", "should end in"),
        ("predict run scans --preview CHECKPOINT", "is among the inputs"),
        ("predict run scans --csv labels.csv", "is not a table of predictions"),
        ("predict run scans --csv link.csv", "is not a table of predictions"),
        ("export run weights.pt", "is not a model that digits wrote"),
        ("export model.pt model.pt", "is an input"),
        ("report run --out .", "is not part of a report"),
    ],
)
def test_output_replaces_only_same_kind(trained_run, mnist, run_command, arguments, message):
    shutil.copytree(trained_run, "run")
    mnist[1][:2].save("scans")
    checkpoint = max(Path("run/checkpoints").iterdir())
    shutil.copy(checkpoint, "model.pt")
    shutil.copy("scans/7/0000.png", "curves.png")
    torch.save({"mine": torch.ones(1)}, "weights.pt")
    Path("labels.csv").write_text("filename,label\na.png,1\n")
    Path("link.csv").symlink_to(checkpoint)
    expected = snapshot_files(Path())
    with pytest.raises(UserError, match=message):
        run_command(*arguments.replace("CHECKPOINT", str(checkpoint)).split())
    assert snapshot_files(Path()) == expected


@pytest.mark.slow
def test_repeated_command_overwrites_outputs(trained_run, mnist, run_command):
    mnist[1][:2].save("scans")
    for _ in range(2):
        run_command(
            "predict", trained_run, "scans", "--csv", "out.csv", "--preview", "scans/seen.png"
        )
        run_command("export", trained_run, "out.pt")
        run_command("report", trained_run, "--out", "pages")
    assert len(Path("out.csv").read_text().splitlines()) == 3 and Path("pages/report.html").exists()


def write_text_output(path, text):
    with write_output(path) as partial:
        partial.write_text(text)


def test_only_changed_content_is_backed_up():
    path = Path("out.csv")
    write_text_output(path, "first")
    os.utime(path, (0, 0))
    write_text_output(path, "second")
    assert {file.name for file in Path().iterdir()} == {".out.csv.sha256", "out.csv"}
    for number in (1, 2):
        path.write_text(f"edit {number}")
        write_text_output(path, "second")
        assert Path(f"out-edited-{number}.csv").read_text() == f"edit {number}"
    Path(".out.csv.sha256").unlink()
    write_text_output(path, "third")
    assert (Path("out-edited-3.csv").read_text(), path.read_text()) == ("second", "third")


def test_failed_write_changes_nothing():
    write_text_output(path := Path("out.csv"), "first")
    path.write_text("edited")
    expected = snapshot_files(Path())
    with pytest.raises(KeyboardInterrupt), write_output(path) as partial:
        partial.write_text("second")
        raise KeyboardInterrupt
    assert snapshot_files(Path()) == expected


def test_predict_reports_unread_files(trained_run, mnist, run_command):
    mnist[1][:1].save("scans")
    for name in ("form.pdf", "photo.xyz"):
        Path("scans", name).write_bytes(b"%PDF-1.4")
    status, output = run_command("predict", trained_run, "scans")
    assert status == 1 and "form.pdf: unreadable" in output and "photo.xyz" in run_command.stderr


def test_predict_keeps_table_ids(trained_run, mnist, run_command):
    rows = np.column_stack([[907, 12, 500], mnist[1].pixels[:3].reshape(3, -1)])
    header = ",".join(["Sample ID", *(f"pixel{n}" for n in range(784))])
    np.savetxt("test.csv", rows, "%d", ",", header=header, comments="")
    run_command("predict", trained_run, "test.csv", "--csv", "out.csv")
    assert Path("out.csv").read_text() == "ImageId,Label\n907,7\n12,2\n500,1\n"


def test_single_array_shapes_and_ranges(trained_run, mnist, run_predict):
    seven, model = mnist[1].pixels[0], digits.load(trained_run)
    arrays = [seven[..., None], seven.ravel(), np.rint(seven / 16), seven / 255 * 1.0001]
    assert [model.predict(array).digit for array in arrays] == [7] * 4
    np.save("one.npy", arrays[0])
    assert [record["digit"] for record in run_predict(trained_run, "one.npy")] == [7]


def test_class_name_control_characters_are_escaped(run_train, run_command, capsys):
    [file, *_] = make_color_images(30).save("photos", ["\x1b[2Jred", "green\x07", "blue"])
    run = run_train("data.source=photos")
    output = capsys.readouterr().out + run_command("evaluate", run.path)[1]
    output += run_command("predict", run.path, file)[1]
    assert r"\x1b[2Jred" in output and "\x1b" not in output and "\x07" not in output
