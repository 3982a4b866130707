import json
from pathlib import Path

import pytest
import torch
from torch import nn

import digits
from digits.errors import UserError


@pytest.mark.slow
@pytest.mark.parametrize("overrides", [["model.views=yes"], ["model={name: resnet18, size: 32}"]])
def test_onnx_logits_match_for_any_batch_size(run_train, run_command, mnist, overrides):
    onnxruntime = pytest.importorskip("onnxruntime")
    run = run_train("data.limit=64", "epochs=1", *overrides, config="fast")
    run_command("export", run.path, "model.onnx")
    assert {path.name for path in Path().iterdir()} == {"run", "model.onnx"}
    session = onnxruntime.InferenceSession("model.onnx")
    for batch_size in (1, 5):
        pixels = mnist[0].pixels[:batch_size]
        [logits] = session.run(None, {"images": pixels[:, None].astype("float32") / 255})
        torch.testing.assert_close(
            torch.from_numpy(logits),
            digits.load(run.path).compute_logits(pixels),
            atol=1e-3,
            rtol=1e-3,
        )


@pytest.mark.slow
def test_state_dict_loads_into_tutorial_lenet(run_train, run_command, mnist):
    run = run_train(config="lenet")
    _, output = run_command("export", run.path, "lenet.pt")
    assert f"in order: {json.dumps(list('0123456789'))}" in output
    tutorial_model = nn.Sequential(
        *(
            nn.Conv2d(1, 6, 5),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Conv2d(6, 16, 5),
            nn.ReLU(),
            nn.MaxPool2d(2),
        ),
        *(
            nn.Flatten(),
            nn.Linear(256, 120),
            nn.ReLU(),
            nn.Linear(120, 84),
            nn.ReLU(),
            nn.Linear(84, 10),
        ),
    )
    tutorial_model.load_state_dict(torch.load("lenet.pt", weights_only=True))
    pixels = mnist[1].pixels[:20]
    torch.testing.assert_close(
        tutorial_model(torch.from_numpy(pixels[:, None]) / 255),
        digits.load(run.path).compute_logits(pixels),
    )
    with pytest.raises(UserError, match=r"\.onnx or \.pt"):
        run_command("export", run.path, "lenet.h5")
