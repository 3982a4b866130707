"""What `digits.load` returns, and what the commands use."""

import copy
import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from os import PathLike, fspath, getpid
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from digits.checkpoint.file import open_model
from digits.data.batch import to_model_input
from digits.data.sources.python import to_numpy
from digits.distributed.devices import select_inference_device
from digits.distributed.hardware import use_exact_fp32
from digits.errors import UserError
from digits.images.arrays import is_stack
from digits.images.decoding import ImageInput
from digits.images.migrations import choose_newest_spec, have_same_framing_rules
from digits.images.parallel import get_file_size, map_in_parallel
from digits.images.spec import InputSpec
from digits.inference.evaluation import BatchedModel
from digits.models import Classifier
from digits.speed.layers import optimize_layers
from digits.tasks import Task, get_task_class
from digits.tasks.readings import Reading
from digits.transforms.preprocessing import PreprocessResult, create_preprocessor

_IMPORTING_PID = getpid()


class Ensemble(nn.Module):
    def __init__(self, members: Sequence[nn.Module], task: Task) -> None:
        super().__init__()
        self.members, self.task = nn.ModuleList(members), task

    def forward(self, images: Tensor) -> Tensor:
        return self.task.combine_outputs(torch.stack([each(images) for each in self.members], 1))


class Predictor:
    """`module` is the `nn.Module`: N x `spec.shape` in [0, 1], to a logit for each of `classes`."""

    def __init__(
        self,
        paths: Sequence[str | PathLike[str]],
        trust_code: bool = False,
        network: nn.Module | None = None,
        batch_size: int | None = None,
        device: str | torch.device = "cpu",
    ) -> None:
        if not paths:
            raise UserError("name at least one run directory or checkpoint")
        _limit_threads_after_fork()
        self.checkpoints = [open_model(Path(path).expanduser()) for path in paths]
        self.metadata, self.trust_code = self.checkpoints[0].metadata, trust_code
        self.classes = self.metadata.classes
        self.spec = choose_newest_spec(each.metadata.input_spec for each in self.checkpoints)
        self.task = get_task_class(self.metadata.config.model, trust_code)(self.classes)
        self.preprocessor = create_preprocessor(self.spec)
        self.members: list[Classifier] = []
        for path, checkpoint in zip(paths, self.checkpoints, strict=True):
            self._check_member(path, checkpoint.metadata)
            own_network = copy.deepcopy(network) if self.members else network
            model = checkpoint.load_model(trust_code, own_network)
            optimize_layers(model.network, checkpoint.metadata.config)
            self.members.append(model)
            kept = checkpoint.state.keys() & {"trained_on"}  # The rest is dropped to free memory.
            checkpoint.state = {name: checkpoint.state[name] for name in kept}
        self.module: nn.Module = self.members[0]
        if len(paths) > 1:
            self.module = Ensemble(self.members, self.task).eval()
        self._batch_size = batch_size or self.metadata.config.eval_batch_size
        self.to(device)

    @property
    def device(self) -> torch.device:
        return next(self.module.parameters()).device

    @property
    def batch_size(self) -> int:
        return self._batch_size or min(m.choose_eval_batch_size(self.device) for m in self.members)

    def to(self, device: str | torch.device) -> "Predictor":
        self.module.to(select_inference_device(device))
        return self

    def predict(self, pictures: Any) -> Any:
        """Return a Reading for one image, and a list for a list or a batch in one array."""
        images = to_numpy(pictures) if isinstance(pictures, Tensor) else pictures
        if isinstance(images, np.ndarray):
            if is_stack(images, self.spec, "the array"):
                results = self.preprocessor.preprocess_array(images, "the array", self.is_single)
                return list(self.read_preprocessed(results)) if len(images) else []
        elif isinstance(images, Iterable) and not isinstance(images, str | bytes):
            if not (
                isinstance(images, Sequence) and all(isinstance(i, str | PathLike) for i in images)
            ):
                return list(self.read(images))
            preprocess = partial(self.preprocessor.try_preprocess, single=self.is_single)
            return list(
                self.read_preprocessed(
                    map_in_parallel(preprocess, map(fspath, images), get_file_size)
                )
            )
        return next(self.read([images]))

    def read(self, pictures: Iterable[ImageInput | Tensor]) -> Iterator[Reading]:
        """As `predict`, but lazily and in constant memory."""
        images = (to_numpy(each) if isinstance(each, Tensor) else each for each in pictures)
        results = (self.preprocessor.try_preprocess(image, self.is_single) for image in images)
        return self.read_preprocessed(results)

    def evaluate(self, data: Any = None, ignore: str = "") -> dict[str, Any]:
        """Return what `digits evaluate --json` prints. `data` may be what `digits.train` takes."""
        from digits.inference.scoring import score_predictor

        _limit_threads_after_fork()
        return score_predictor(self, data, ignore).results

    @property
    def is_single(self) -> bool:
        """Whether each image is known to hold one object."""
        return not self.task.reads_rows

    def read_preprocessed(
        self, results: Iterable[PreprocessResult], task: Task | None = None
    ) -> Iterator[Reading]:
        _limit_threads_after_fork()
        for batch in itertools.batched(results, self.batch_size, strict=False):
            images = [result for result in batch if not isinstance(result, str)]
            readings = (task or self.task).read_images(self._infer, images) if images else iter(())
            for result in batch:
                yield Reading((), result) if isinstance(result, str) else next(readings)

    def compute_logits(self, pixels: np.ndarray | Tensor) -> Tensor:
        """`pixels` is preprocessed uint8, N x H x W or N x C x H x W."""
        images = torch.as_tensor(pixels)
        return self._infer(to_model_input(images[:, None] if images.ndim == 3 else images))

    def create_batched_model(self, task: Task) -> BatchedModel:
        return BatchedModel(self._forward, task, self.batch_size)

    def _forward(self, images: Tensor) -> Tensor:
        with torch.no_grad(), use_exact_fp32(images.device):
            return self.module(images)

    def _infer(self, images: Tensor) -> Tensor:
        chunks = images.split(self.batch_size)
        return torch.cat([self._forward(chunk.to(self.device)).float().cpu() for chunk in chunks])

    def _check_member(self, path: object, member: Any) -> None:
        first = self.metadata
        specs = member.input_spec, first.input_spec
        if not (InputSpec.is_compatible(*specs) and have_same_framing_rules(*specs)):
            raise UserError(
                f"ensemble members need identical inputs: {path} has "
                f"{member.input_spec.model_dump_json(exclude_defaults=True)}, "
                f"expected {first.input_spec.model_dump_json(exclude_defaults=True)}"
            )
        for name, actual, expected in (
            ("tasks", member.config.model.task_name, first.config.model.task_name),
            ("classes", member.classes, first.classes),
        ):
            if actual != expected:
                raise UserError(
                    f"ensemble members need identical {name}: {path} has {actual!s:.200}, "
                    f"expected {expected!s:.200}"
                )


def _limit_threads_after_fork() -> None:
    """A forked child has none of its parent's OpenMP threads, and would wait for them forever."""
    if getpid() != _IMPORTING_PID:
        torch.set_num_threads(1)
