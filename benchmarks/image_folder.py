"""The network of the `cifar10` recipe, trained as torchvision's tutorials would train it.

    python -m benchmarks.image_folder DIRECTORY SEED WORKERS

It uses no code of digits. It prints its seconds for 1,000 images over one epoch, and its accuracy.
"""

import json
import multiprocessing
import sys
import time

import torch
from torch import nn
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

from benchmarks.baselines import DEVICE, compute_accuracy, train_epoch

BATCH_SIZE = 500


def build_network(class_count: int) -> nn.Module:
    def build_block(
        in_channels: int, out_channels: int, pool: bool, kernel: int = 3, stride: int = 1
    ) -> nn.Module:
        convolution = nn.Conv2d(in_channels, out_channels, kernel, stride, padding=1, bias=False)
        pooling = [nn.MaxPool2d(2)] if pool else []
        return nn.Sequential(convolution, *pooling, nn.BatchNorm2d(out_channels), nn.GELU())

    return nn.Sequential(
        *(build_block(3, 32, False, 4, 2), build_block(32, 64, False), build_block(64, 128, True)),
        *(build_block(128, 192, True), build_block(192, 192, False)),
        *(nn.MaxPool2d(4), nn.Flatten(), nn.Linear(192, class_count)),
    )


def main(directory: str, seed: str, workers: str) -> None:
    torch.manual_seed(int(seed))
    normalization = [
        transforms.ToTensor(),
        transforms.Normalize([0.49, 0.48, 0.45], [0.25, 0.24, 0.26]),
    ]
    augmentation = [
        transforms.RandomHorizontalFlip(),
        transforms.RandomCrop(32, 2, padding_mode="reflect"),
    ]
    train = datasets.ImageFolder(
        f"{directory}/train", transforms.Compose(augmentation + normalization)
    )
    test = datasets.ImageFolder(f"{directory}/test", transforms.Compose(normalization))
    model = build_network(len(train.classes)).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9)
    multiprocessing.set_start_method("fork")  # As in digits. The default method is far slower.
    start = time.perf_counter()
    train_epoch(
        model, optimizer, DataLoader(train, BATCH_SIZE, shuffle=True, num_workers=int(workers))
    )
    images_per_second = len(train) / (time.perf_counter() - start)
    accuracy = compute_accuracy(model, DataLoader(test, BATCH_SIZE, num_workers=int(workers)))
    print(json.dumps({"seconds_per_1000": 1000 / images_per_second, "test_accuracy": accuracy}))


if __name__ == "__main__":
    main(*sys.argv[1:])
