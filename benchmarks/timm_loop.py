"""A model at 224 pixels with timm's loader, mixed precision and channels-last.

    python -m benchmarks.timm_loop DIRECTORY SEED EPOCHS BATCH_SIZE [MODEL]

A MODEL whose name has a tag is pretrained. This uses no code of digits. Its `train_seconds`
includes decoding, which it repeats in each epoch.
"""

import json
import multiprocessing
import sys
import time

import timm
import torch
from timm.data import create_dataset, create_loader
from timm.optim import create_optimizer_v2

from benchmarks.baselines import DEVICE, compute_accuracy


def main(
    directory: str, seed: str, epochs: str, batch_size: str, model_name: str = "resnet50"
) -> None:
    multiprocessing.set_start_method("fork")
    torch.manual_seed(int(seed))
    torch.backends.cudnn.benchmark = True
    config = timm.get_pretrained_cfg(model_name)
    assert config
    train, test = (
        create_loader(
            create_dataset("", f"{directory}/{name}"),
            (3, 224, 224),
            int(batch_size),
            is_training=name == "train",
            color_jitter=0,
            mean=config.mean,
            std=config.std,
            crop_pct=config.crop_pct,
            interpolation=config.interpolation,
            num_workers=torch.get_num_threads(),
            device=DEVICE,
        )
        for name in ("train", "test")
    )
    model = timm.create_model(
        model_name, "." in model_name, num_classes=len(train.dataset.reader.class_to_idx)
    )
    model.to(DEVICE).to(memory_format=torch.channels_last)
    optimizer = create_optimizer_v2(model, "adamw", 3e-4, 0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 3e-4, int(epochs) * len(train), pct_start=0.1, cycle_momentum=False
    )
    autocast = torch.autocast(DEVICE.type, torch.bfloat16, enabled=DEVICE.type == "cuda")
    start = time.perf_counter()
    for _ in range(int(epochs)):
        for images, labels in train:
            optimizer.zero_grad()
            with autocast:
                logits = model(images.contiguous(memory_format=torch.channels_last))
                loss = torch.nn.functional.cross_entropy(logits, labels)
            loss.backward()
            optimizer.step()
            schedule.step()
    with autocast:
        accuracy = compute_accuracy(model, test)
    print(json.dumps({"train_seconds": time.perf_counter() - start, "test_accuracy": accuracy}))


if __name__ == "__main__":
    main(*sys.argv[1:])
