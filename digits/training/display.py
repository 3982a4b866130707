"""What a run prints: its header, a line for each epoch, and its progress."""

import math
import re
import sys
from itertools import groupby

import torch
from torch import nn

from digits.checkpoint.run_directory import Row
from digits.config.schema import Config
from digits.data.fetchers import StreamingFetcher
from digits.data.splits import Split
from digits.distributed.signals import handle_broken_pipe
from digits.models import Classifier
from digits.scores import format_score, is_accuracy_misleading
from digits.terminal import ProgressDisplay, escape_control_characters, log_warning
from digits.training.builder import StepBuilder
from digits.training.starting import InitialState

MIN_GPU_BYTES = 64 << 20  # Of one forward pass's activations, in fp32.


class Display:
    def __init__(self, initial: InitialState, is_main: bool) -> None:
        self.initial, self.is_main = initial, is_main
        self._progress = ProgressDisplay(initial.metadata.total_steps, sys.stdout)

    def print_lines(self, *lines: str) -> None:
        if self.is_main and lines:
            with handle_broken_pipe():
                print(*map(escape_control_characters, lines), sep="\n", flush=True)

    def print_header(self, builder: StepBuilder) -> None:
        metadata, splits = self.initial.metadata, self.initial.splits.to_dict()
        splits["calibration"] = self.initial.splits.calibration
        config = builder.config
        context = builder.context
        runtime = builder.runtime
        model = builder.model
        device = (
            torch.cuda.get_device_name(context.device) if context.device.type == "cuda" else "cpu"
        )
        optimizers = dict.fromkeys(f"{each.name} at {each.lr:g}" for each in config.optimizers)
        layers = config.model.name if config.model.kind == "timm" else _format_layers(model.network)
        streamed = ", streamed" if isinstance(builder.loader.fetcher, StreamingFetcher) else ""
        epochs = "1 epoch" if config.epochs == 1 else f"{config.epochs:g} epochs"
        resuming = f", resuming at step {metadata.state.step:,}" if metadata.state.step else ""
        self.print_lines(
            f"device  {device}, world size {context.world_size}, threads {runtime.threads}, "
            f"{runtime.precision}",
            f"data    {config.data.source}{streamed}",
            *(_format_split(title, split) for title, split in splits.items() if len(split)),
            builder.task.format_classes(),
            f"input   {metadata.input_spec}",
            f"model   {layers}",
            f"        {model.count_parameters():,} parameters",
            f"plan    {epochs}, {metadata.total_steps:,} steps of {config.batch_size}, "
            f"{', then '.join(optimizers)}",
            f"run     {config.run_dir}{resuming}",
        )

    def show_row(self, row: Row) -> None:
        if "epoch_loss" not in row:
            line = f"step {row['step']:,}/{self.initial.metadata.total_steps:,}"
            line += f"  loss {row['loss']:.4f}  {row['images_per_second']:,} images/s"
            with handle_broken_pipe():
                self._progress.update(row["step"], line)
            return
        names, parts = self.initial.score_names, []
        for split, title in (("epoch", ""), ("val", "validation "), ("test", "test ")):
            if f"{split}_loss" in row:
                all_scores = {
                    key.removeprefix(f"{split}_"): row[key]
                    for key in row
                    if key.startswith(f"{split}_")
                }
                shown = (
                    [*names, "balanced_accuracy"] if is_accuracy_misleading(all_scores) else names
                )
                scores = {
                    n.replace("_", " "): format_score(n, all_scores[n])
                    for n in [*shown, self.initial.metadata.config.monitor or "loss"]
                    if n in all_scores
                }
                parts.append(title + "  ".join(f"{name} {text}" for name, text in scores.items()))
        parts.append(f"{row['seconds']:.1f} s")
        self.print_lines(f"epoch {round(row['epoch'], 2):g}  {'  |  '.join(parts)}")

    def close(self) -> None:
        with handle_broken_pipe():
            self._progress.close()


def warn_about_small_batch(config: Config, model: Classifier, gpu_count: int) -> None:
    """Below MIN_GPU_BYTES, a GPU's step takes the time of its kernel launches at any batch size."""
    min_local_size = math.ceil(MIN_GPU_BYTES / sum(model.activation_bytes))
    if gpu_count > 1 and int(config.batch_size) < gpu_count * min_local_size:
        log_warning(
            f"batch_size={config.batch_size} is too small to gain from {gpu_count} GPUs: that "
            f"takes about batch_size={gpu_count * 2 ** math.ceil(math.log2(min_local_size))} with "
            f"a new learning rate, or a sweep such as --multirun 'seed=range({gpu_count})'"
        )


def _format_split(title: str, split: Split) -> str:
    line = f"        {len(split):,} {title}: {split.origin}"
    unreadable = len(split) - len(split.dataset)
    return f"{line} ({unreadable:,} unreadable, which count as wrong)" if unreadable else line


def _format_layers(network: nn.Module) -> str:
    def format_layer(layer: nn.Module) -> str:
        if isinstance(layer, nn.Conv2d):
            stride = f"/{layer.stride[0]}" if layer.stride[0] > 1 else ""
            return f"conv {layer.out_channels} {'x'.join(map(str, layer.kernel_size))}{stride}"
        if isinstance(layer, nn.Linear):
            return f"linear {layer.out_features}"
        if isinstance(layer, nn.Sequential):
            runs = [(name, len(list(same))) for name, same in groupby(map(format_layer, layer))]
            return ", ".join(f"{n} x {name}" if n > 1 else name for name, n in runs)
        return re.sub(r"(\dd|2x2)$", "", type(layer).__name__.lower())

    return ", ".join(map(format_layer, network.children())) or format_layer(network)
