"""Learning from a teacher, and exporting features."""

from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_runs_identical, make_color_images

import digits
from digits.errors import UserError
from digits.images.prepare import prepare


@pytest.mark.slow
def test_student_follows_the_teacher_by_class_name(run_train, run_evaluate):
    data = make_color_images(90)
    data.save("true", ["a", "b", "c"])
    make_color_images(3, seed=2).save("true", ["_other"] * 3)
    make_color_images(90, seed=1).save("wrong", ["b", "c", "a"])
    data.save("check", ["a", "b", "c"])
    teacher = run_train("data.source=true", "epochs=20", name="teacher")
    overrides = ["data.source=wrong", "data.size=12", f"distill.teacher={teacher.path}"]
    overrides += ["distill.weight=1", "epochs=20", "optimizer.lr=0.01"]
    whole = run_train(*overrides, name="whole")
    assert run_evaluate(whole.path, "--data", "check")["accuracy"] > 0.9
    run_train(*overrides, "stop_at_step=7")
    assert_runs_identical(run_train(*overrides), whole)
    run_train("data.source=true", "epochs=21", name="teacher")
    with pytest.raises(UserError, match="is not the model that"):
        run_train(*overrides)
    with pytest.raises(UserError, match="does not know the class '_other'"):
        run_train("data.source=true", f"distill.teacher={whole.path}", name="third")


@pytest.mark.parametrize("mirror", ["no", "yes"])
def test_embeddings_are_the_input_of_the_head(run_train, run_command, mirror):
    paths = make_color_images(12).save("data")
    run = run_train("data.source=data", "model.hidden=[7]", f"model.mirror={mirror}")
    Path("data/blue/0000.png").write_text("damaged")
    arguments = ["predict", run.path, "data", "--batch-size=5", "--embeddings", "out.npz"]
    assert run_command(*arguments)[0] == 1
    saved, model = np.load("out.npz"), digits.load(run.path)
    assert saved["inputs"].tolist() == sorted(map(str, paths))
    images = np.stack([prepare(str(name), spec=model.spec)[0].input for name in saved["inputs"]])
    with torch.no_grad():
        logits = model.module.network[-1](torch.from_numpy(saved["embeddings"]))
        torch.testing.assert_close(logits, model.module(torch.from_numpy(images)))
