"""Baseline training scripts. They use no code of digits, only its copy of MNIST.

    python -m benchmarks.baselines KIND RECIPE DATA_DIRECTORY SEED [EPOCHS]

Each prints its accuracy, and its seconds from the first step to the end of one test pass.
"""

import json
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Subset
from torchvision import datasets, models, transforms

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
Batches = Iterable[tuple[Tensor, Tensor]]
TrainingResult = tuple[float, float]  # The start time of the first step, and the test accuracy.


def build_mlp() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))


def build_lenet() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(256, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
    )


def build_cnn() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(3136, 128), nn.ReLU(), nn.Linear(128, 10)),
    )


def build_resnet18() -> nn.Module:
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    model = models.resnet18()
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.tv_in1k", "model.safetensors")))
    model.requires_grad_(False)
    model.fc = nn.Linear(512, 10)
    return model


@dataclass(frozen=True)
class Recipe:
    build_model: Callable[[], nn.Module]
    stages: list[tuple[int, float]]  # Epochs and learning rate.
    normalised: bool = False


RECIPES = {
    "mlp": Recipe(build_mlp, [(5, 0.05)]),
    "lenet": Recipe(build_lenet, [(5, 0.05)]),
    "cnn": Recipe(build_cnn, [(5, 0.01)], normalised=True),
    "resnet18": Recipe(build_resnet18, [(2, 0.05), (1, 0.005)]),
    "fast": Recipe(nn.Identity, [], normalised=True),
}


def create_loaders(recipe: Recipe, root: str) -> tuple[DataLoader, DataLoader]:
    pipeline = [transforms.ToTensor()]
    if recipe.normalised:
        pipeline.append(transforms.Normalize(0.1307, 0.3081))
    if recipe.build_model is build_resnet18:
        imagenet = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
        pipeline = [transforms.Resize(64), transforms.Grayscale(3), *pipeline, imagenet]
    train, test = (
        datasets.MNIST(root, is_train, transforms.Compose(pipeline)) for is_train in (True, False)
    )
    if recipe.build_model is build_resnet18:
        train = Subset(train, range(12_000))
    return DataLoader(train, 64, shuffle=True), DataLoader(test, 256)


class InMemoryLoader:
    def __init__(self, recipe: Recipe, root: str, train: bool, batch_size: int) -> None:
        data = datasets.MNIST(root, train)
        images = data.data[:, None].to(DEVICE) / 255
        self.images = (images - 0.1307) / 0.3081 if recipe.normalised else images
        self.labels, self.shuffle, self.batch_size = data.targets.to(DEVICE), train, batch_size

    def __iter__(self) -> zip[tuple[Tensor, Tensor]]:
        order = torch.randperm(len(self.labels), device=DEVICE) if self.shuffle else slice(None)
        batches = (
            self.images[order].split(self.batch_size),
            self.labels[order].split(self.batch_size),
        )
        return zip(*batches, strict=True)


def train_epoch(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    batches: Batches,
    after_step: Callable[[], None] = lambda: None,
) -> None:
    for images, labels in batches:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images.to(DEVICE)), labels.to(DEVICE))
        loss.backward()
        optimizer.step()
        after_step()


@torch.no_grad()
def compute_accuracy(model: nn.Module, batches: Batches) -> float:
    model.to(DEVICE).eval()
    is_correct = [
        model(images.to(DEVICE)).argmax(1) == labels.to(DEVICE) for images, labels in batches
    ]
    return float(torch.cat(is_correct).double().mean())


def train_with_sgd(recipe: Recipe, train: Batches, test: Batches) -> TrainingResult:
    model, start = recipe.build_model().to(DEVICE), 0.0
    for epochs, learning_rate in recipe.stages:
        optimizer = torch.optim.SGD(
            [p for p in model.parameters() if p.requires_grad], learning_rate, 0.9
        )
        start = start or time.perf_counter()
        for _ in range(epochs):
            train_epoch(model, optimizer, train)
        model.requires_grad_(True)
    return start, compute_accuracy(model, test)


def run_tutorial(recipe: Recipe, root: str) -> TrainingResult:
    return train_with_sgd(recipe, *create_loaders(recipe, root))


def run_resident(recipe: Recipe, root: str) -> TrainingResult:
    return train_with_sgd(
        recipe, InMemoryLoader(recipe, root, True, 64), InMemoryLoader(recipe, root, False, 256)
    )


def run_lightning(recipe: Recipe, root: str) -> TrainingResult:
    from lightning import LightningModule, Trainer

    [(epochs, learning_rate)] = recipe.stages

    class Classifier(LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = recipe.build_model()

        def on_train_start(self) -> None:
            self.start = time.perf_counter()

        def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
            return nn.functional.cross_entropy(self.model(batch[0]), batch[1])

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.SGD(self.parameters(), learning_rate, 0.9)

    module, (train, test) = Classifier(), create_loaders(recipe, root)
    Trainer(max_epochs=epochs, devices=1, barebones=True).fit(module, train)  # The fastest mode.
    return module.start, compute_accuracy(module.model, test)


def run_record(recipe: Recipe, root: str) -> TrainingResult:
    """The recipe of tuomaso/train_mnist_fast, the fastest published to reach 99%."""
    model = nn.Sequential(
        *(nn.Conv2d(1, 24, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(24, 32, 3), nn.MaxPool2d(2), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(800, 256), nn.ReLU(), nn.Linear(256, 10)),
    ).to(DEVICE)
    train, test = (list(InMemoryLoader(recipe, root, is_train, 256)) for is_train in (True, False))
    optimizer = torch.optim.Adam(model.parameters(), betas=(0.7, 0.9))
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 0.01, len(train), cycle_momentum=False
    )
    start = time.perf_counter()
    train_epoch(model, optimizer, train, schedule.step)
    return start, compute_accuracy(model, test)


def main(kind: str, name: str, root: str, seed: str, epochs: str = "") -> None:
    recipe = RECIPES[name]
    if epochs:
        recipe = Recipe(recipe.build_model, [(int(epochs), recipe.stages[0][1])], recipe.normalised)
    torch.manual_seed(int(seed))
    baselines = {
        "tutorial": run_tutorial,
        "resident": run_resident,
        "lightning": run_lightning,
        "record": run_record,
    }
    start, accuracy = baselines[kind](recipe, root)
    print(json.dumps({"train_seconds": time.perf_counter() - start, "test_accuracy": accuracy}))


if __name__ == "__main__":
    main(*sys.argv[1:])
