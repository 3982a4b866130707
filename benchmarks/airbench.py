"""Our implementation of the Muon recipe of KellerJordan/cifar10-airbench, from JPEG files.

    python -m benchmarks.airbench DIRECTORY SEED [EPOCHS]

It uses no code of digits. It prints its accuracy, and its seconds for 1,000 images after loading,
compilation and a short warm-up.
"""

import json
import math
import multiprocessing
import sys
import time

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad, unfold
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

from benchmarks.baselines import DEVICE

IS_GPU = DEVICE.type == "cuda"
DTYPE = torch.float16 if IS_GPU else torch.float32
BATCH_SIZE, SHIFT, WHITENING_BIAS_EPOCHS = 2000, 2, 3
BIAS_RATE, HEAD_RATE, MUON_RATE, WEIGHT_DECAY = 0.053, 0.67, 0.24, 2e-6 * BATCH_SIZE
MEAN, STD = (0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)


def load_split(directory: str) -> tuple[Tensor, Tensor]:
    dataset = datasets.ImageFolder(directory, transforms.PILToTensor())
    batches = DataLoader(dataset, 500, num_workers=torch.get_num_threads())
    images, labels = (torch.cat(each).to(DEVICE) for each in zip(*batches, strict=True))
    return transforms.Normalize(MEAN, STD)(images / 255).to(DTYPE), labels


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.whitening, self.head = nn.Conv2d(3, 24, 2), nn.Linear(256, 10, bias=False)
        layers: list[nn.Module] = [nn.GELU()]
        for inputs, width in ((24, 64), (64, 256), (256, 256)):
            first, second = (nn.Conv2d(n, width, 3, padding=1, bias=False) for n in (inputs, width))
            norms = [nn.BatchNorm2d(width, eps=1e-12, momentum=0.4) for _ in range(2)]
            layers += [first, nn.MaxPool2d(2), norms[0], nn.GELU(), second, norms[1], nn.GELU()]
        self.body = nn.Sequential(*layers, nn.MaxPool2d(3), nn.Flatten())
        self.to(DEVICE).to(memory_format=torch.channels_last)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                layer.to(DTYPE)
            if isinstance(layer, nn.BatchNorm2d) or layer is self.whitening:
                layer.weight.requires_grad_(False)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.body(self.whitening(images))) / self.head.in_features

    @torch.no_grad()
    def initialize(self, images: Tensor) -> None:
        for layer in (*self.body, self.head):
            if isinstance(layer, nn.Conv2d | nn.BatchNorm2d | nn.Linear):
                layer.reset_parameters()
            if isinstance(layer, nn.Conv2d):
                nn.init.dirac_(layer.weight[: layer.in_channels])
        self.head.weight /= self.head.weight.std()
        patches = unfold(images.float(), 2).transpose(0, 1).flatten(1)
        variances, components = torch.linalg.eigh(patches @ patches.T / patches.shape[1])
        filters = (components / (variances + 5e-4).sqrt()).T.reshape(12, 3, 2, 2)
        self.whitening.weight.copy_(torch.cat([filters, -filters]))
        self.whitening.bias.zero_()  # type: ignore[union-attr]


@torch.compile(disable=not IS_GPU)
def orthogonalize(matrix: Tensor) -> Tensor:
    values = matrix.bfloat16() if IS_GPU else matrix
    values = values / (values.norm() + 1e-7)
    for _ in range(3):
        gram = values @ values.T
        values = 3.4445 * values + (2.0315 * gram @ gram - 4.775 * gram) @ values
    return values


@torch.no_grad()
def step_muon(velocities: dict[Tensor, Tensor], rate: float, momentum: float = 0.6) -> None:
    for weight, velocity in velocities.items():
        assert weight.grad is not None
        lookahead = weight.grad.add(velocity.mul_(momentum).add_(weight.grad), alpha=momentum)
        weight.mul_(len(weight) ** 0.5 / weight.norm())
        weight.sub_(orthogonalize(lookahead.flatten(1)).view_as(weight), alpha=rate)


def crop_randomly(padded: Tensor) -> Tensor:
    count, side = len(padded), padded.shape[-1] - 2 * SHIFT
    top, left = torch.randint(2 * SHIFT + 1, (2, count), device=DEVICE)
    windows = padded.unfold(2, side, 1).unfold(3, side, 1)
    crops = windows[torch.arange(count, device=DEVICE), :, top, left]
    return crops.contiguous(memory_format=torch.channels_last)


def train(model: Network, images: Tensor, labels: Tensor, epochs: float) -> None:
    model.train().initialize(images[:5000])
    trained = [parameter for parameter in model.body.parameters() if parameter.requires_grad]
    velocities: dict[Tensor, Tensor] = {p: torch.zeros_like(p) for p in trained if p.ndim == 4}
    groups = [[model.whitening.bias], [p for p in trained if p.ndim == 1], [model.head.weight]]
    rates = BIAS_RATE, BIAS_RATE, HEAD_RATE
    optimizer = torch.optim.SGD(
        [
            {"params": p, "weight_decay": WEIGHT_DECAY / r}
            for p, r in zip(groups, rates, strict=True)
        ],
        momentum=0.85,
        nesterov=True,
        fused=True,
    )
    is_flipped = torch.rand(len(images), 1, 1, 1, device=DEVICE) < 0.5
    padded = pad(torch.where(is_flipped, images.flip(3), images), (SHIFT,) * 4, "reflect")
    epoch_steps = len(images) // BATCH_SIZE
    step_count = math.ceil(epochs * epoch_steps)
    for step in range(step_count):
        epoch, offset = divmod(step, epoch_steps)
        if not offset:  # Each image is flipped in every other epoch.
            crops = crop_randomly(padded.flip(3) if epoch % 2 else padded)
            order = torch.randperm(len(images), device=DEVICE).split(BATCH_SIZE)
        bias_factor = 1 - step / (min(epochs, WHITENING_BIAS_EPOCHS) * epoch_steps)
        model.whitening.bias.requires_grad_(bias_factor > 0)  # type: ignore[union-attr]
        logits, targets = model(crops[order[offset]]), labels[order[offset]]
        cross_entropy(logits, targets, label_smoothing=0.2, reduction="sum").backward()
        factor = 1 - step / step_count
        factors = max(bias_factor, 0), factor, factor
        for group, rate, each in zip(optimizer.param_groups, rates, factors, strict=True):
            group["lr"] = rate * each
        optimizer.step()
        step_muon(velocities, MUON_RATE * factor)
        model.zero_grad()


@torch.no_grad()
def compute_accuracy(model: Network, images: Tensor, labels: Tensor) -> float:
    """Over six views: the image and two diagonal shifts of it, each with its mirror image."""
    model.eval()
    predictions = []
    for batch in images.split(BATCH_SIZE):
        padded = pad(batch, (1,) * 4, "reflect")
        views = (batch, 2), (padded[..., :-2, :-2], 1), (padded[..., 2:, 2:], 1)
        logits = [
            weight * model(each.contiguous(memory_format=torch.channels_last))
            for view, weight in views
            for each in (view, view.flip(3))
        ]
        predictions.append(torch.stack(logits).sum(0).argmax(1))
    return float((torch.cat(predictions) == labels).double().mean())


def main(directory: str, seed: str, epochs: str = "8") -> None:
    multiprocessing.set_start_method("fork")
    torch.backends.cudnn.benchmark = True
    train_split, test_split = (load_split(f"{directory}/{name}") for name in ("train", "test"))
    model = Network()
    if IS_GPU:
        model.compile(mode="max-autotune")
        images, labels = (each[: 2 * BATCH_SIZE] for each in train_split)
        train(model, images, labels, WHITENING_BIAS_EPOCHS + 2)
        compute_accuracy(model, *test_split)
        torch.cuda.synchronize()
    torch.manual_seed(int(seed))
    start = time.perf_counter()
    train(model, *train_split, float(epochs))
    if IS_GPU:
        torch.cuda.synchronize()
    seconds = 1000 * (time.perf_counter() - start) / (float(epochs) * len(train_split[0]))
    accuracy = compute_accuracy(model, *test_split)
    print(json.dumps({"warm_seconds_per_1000": seconds, "test_accuracy": accuracy}))


if __name__ == "__main__":
    main(*sys.argv[1:])
