"""Validation, testing and calibration during a run."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from digits.data.fetchers import ResidentFetcher, create_fetcher
from digits.distributed.hardware import use_exact_fp32
from digits.distributed.preemption import PreemptionHandler
from digits.distributed.signals import StopRequested
from digits.inference.evaluation import BatchedModel, evaluate_model
from digits.inference.report_data import choose_watched_indices, predict_samples
from digits.models import Classifier
from digits.tasks import Metrics
from digits.tasks.criterion import needs_calibration
from digits.training.builder import StepBuilder
from digits.training.starting import InitialState

# With no held-out images, the temperature is fitted on at most this many images and pixels.
MAX_AUGMENTED_IMAGES, MAX_AUGMENTED_VALUES = 2000, 16 << 20

Scores = dict[str, float]


class Evaluator:
    """It runs in fp32, as `evaluate` does, except to validate under `deterministic=no`."""

    def __init__(
        self, initial: InitialState, builder: StepBuilder, preemption: PreemptionHandler
    ) -> None:
        splits = initial.splits
        self.splits, self.preemption, self.loader = splits, preemption, builder.loader
        self.config, self.task, self.context = builder.config, builder.task, builder.context
        data, device, test = self.config.data, self.context.device, splits.final.dataset
        self._validation_fetcher = create_fetcher(splits.validation.dataset, data, device)
        self._test_fetcher = (
            create_fetcher(test, data, device) if len(splits.test) else self._validation_fetcher
        )
        watched = test.read(choose_watched_indices(test))
        self._watched_fetcher = ResidentFetcher(*(torch.from_numpy(a).to(device) for a in watched))
        self._autocast = builder.runtime.accelerator.autocast
        self._needs_calibration = needs_calibration(self.task, self.config)
        self._calibrates_on_training = initial.metadata.data.split.calibrates_on_training

    def test(self, model: Classifier) -> Metrics:
        with use_exact_fp32(self.context.device):
            return evaluate_model(
                self._distribute_model(model), self.splits.final, self._test_fetcher
            )

    def end_epoch(self, model: Classifier, is_last: bool) -> tuple[Scores, Scores]:
        """Return the validation and test scores, if any. StopRequested leaves `model` unchanged."""
        temperature = model.temperature
        has_test = self.config.test_every_epoch and len(self.splits.test)
        try:
            validation = self._validate(model, is_last)
            return validation, self.test(model).compute() if has_test else {}
        except StopRequested:
            model.temperature = temperature
            raise

    def predict_watched(self, model: Classifier) -> list[list[Any]]:
        indices = np.arange(len(self._watched_fetcher.targets))
        texts, confidence = predict_samples(
            self.create_batched_model(model), self._watched_fetcher, indices
        )
        return [[text, c and round(c, 3)] for text, c in zip(texts, confidence, strict=True)]

    def create_batched_model(self, model: Classifier, *distribution: Any) -> BatchedModel:
        size = self.config.eval_batch_size or model.choose_eval_batch_size(self.context.device)
        return BatchedModel(model.infer, self.task, size, *distribution)

    def _distribute_model(self, model: Classifier) -> BatchedModel:
        self.context.broadcast(model.buffers())  # Each rank may have its own batch-norm statistics.
        return self.create_batched_model(model, self.context, self.preemption.sync)

    def _validate(self, model: Classifier, is_last: bool) -> Scores:
        """Without a validation split, the model is calibrated only at the end."""

        def apply_temperature(factor: float) -> None:
            model.temperature *= factor

        split = self.splits.validation
        calibrate = apply_temperature if self._needs_calibration else None
        if len(split.dataset):
            batched = self._distribute_model(model)
            if not self.config.deterministic:
                batched = replace(batched, forward=self._autocast()(batched.forward))
            return evaluate_model(batched, split, self._validation_fetcher, calibrate).compute()
        if calibrate and is_last and len(held_out := self.splits.calibration.dataset):
            fetcher = create_fetcher(held_out, self.config.data, self.context.device)
            calibrate(self._distribute_model(model).calibrate(fetcher, len(held_out))[0])
        elif calibrate and is_last and self._calibrates_on_training:
            max_count = MAX_AUGMENTED_VALUES // math.prod(self.loader.dataset.shape)
            _, pixels, targets = self.loader.sample_images(min(MAX_AUGMENTED_IMAGES, max_count))
            fetcher = ResidentFetcher(pixels, targets)
            calibrate(self._distribute_model(model).calibrate(fetcher, len(targets))[0])
        return {}
