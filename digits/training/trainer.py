"""The one training loop: steps, validation, logging and checkpoints."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from digits.checkpoint.file import Checkpoint
from digits.checkpoint.manager import CheckpointManager
from digits.data.batch import Batch
from digits.distributed.preemption import PreemptionHandler
from digits.distributed.seeding import derive_seed, seed_generators
from digits.distributed.signals import StopRequested
from digits.optim.state import get_optimizer_state_dict, load_optimizer_state_dict
from digits.scores import SPLIT_PREFIXES
from digits.tasks import Metrics
from digits.training.builder import StepBuilder
from digits.training.evaluator import Evaluator
from digits.training.execution import wrap_train_step
from digits.training.logger import MetricsLogger, add_prefix
from digits.training.plugin_state import gather_states, get_state, restore_state, restore_states
from digits.training.pruning import should_prune
from digits.training.starting import InitialState
from digits.training.step import TrainStep


class Trainer:
    """Callbacks receive this object. docs/extending.md lists the members that they may use."""

    grad_norm: Tensor | None = None  # Of the last step, before clipping.
    train_step: TrainStep
    _run_step: Callable[[], None]

    def __init__(
        self,
        initial: InitialState,
        builder: StepBuilder,
        evaluator: Evaluator,
        logger: MetricsLogger,
        checkpoints: CheckpointManager,
        preemption: PreemptionHandler,
    ) -> None:
        self.builder, self.evaluator, self.logger = builder, evaluator, logger
        self.checkpoints, self.preemption = checkpoints, preemption
        self.metadata = metadata = initial.metadata
        self.config, self.state = metadata.config, metadata.state
        self.context, self.plan, self.model = builder.context, builder.plan, builder.model
        self.eval_model = builder.ema.model if builder.ema else self.model
        self._models = {"live": self.model} | ({"average": self.eval_model} if builder.ema else {})
        self._callbacks, self._time_phase = builder.callbacks, builder.profiler.time_phase
        self._trained_keys = torch.from_numpy(initial.trained_keys.view(np.int64))
        self._runs_user_code = bool(metadata.plugins) or self.config.model.kind == "object"
        self._dropout_seed = derive_seed(self.config.seed, "dropout", self.context.rank)
        self._last_saved: tuple[int, int] | None = None
        self._start_stage(self.plan.get_stage_index(max(self.state.step - 1, 0)))
        if initial.checkpoint_state:
            self.load_state_dict(initial.checkpoint_state)

    @property
    def optimizer(self) -> Optimizer:
        return self.train_step.optimizer

    def train(self) -> Metrics | StopRequested:
        """Run from the current step to the test metrics, or to a stop.

        Each iteration first finishes the previous step's validation and logging, so a run that was
        stopped during validation resumes there.
        """
        state, plan, stop_at = self.state, self.plan, self.config.stop_at_step
        self._callbacks.call_hook("on_train_start", self)
        self.logger.start_clock()
        self.preemption.mark_saved()
        try:
            if (
                self.config.init_from
                and self.metadata.input_spec.is_variable_width
                and not state.step
            ):
                self._print_initial_scores()
            while True:
                if state.step > state.logged_step and plan.should_validate(state.step):
                    self._write_row(self.validate())
                    self.save()
                elif state.step > state.logged_step and plan.should_log(state.step):
                    self._write_row({})
                if self.metadata.is_finished:
                    return self.test()
                if stop_at is not None and state.step >= stop_at:
                    raise StopRequested
                self.preemption.step()
                if self.preemption.is_save_due:
                    self.save()
                self.step()
        except StopRequested as stop:
            self.save()
            self._wait_for_save()
            return stop

    def step(self) -> None:
        """Prepare what only the host can, and run the `TrainStep`."""
        step, loader = self.state.step, self.builder.loader
        if step >= self.train_step.schedule.steps.stop:
            del self.train_step, self._run_step  # The old DDP wrapper must go before the next.
            self.builder.runtime.accelerator.free_memory()
            self._start_stage(self.plan.get_stage_index(step))
        with self._time_phase("data"):
            loader.seek(step)
        if self.train_step.schedule.runs_on_host:
            self._seed_user_code("schedule", step)
            self.state.lr = self._peak_rate * self.train_step.schedule.update_on_host(step)
        self._seed_user_code("batch", step, self.context.rank)
        self.context.generator.manual_seed(self._dropout_seed + step)
        self._run_step()
        self.logger.count_images(loader.sampler.get_global_size(step))
        self.state.step += 1
        self.builder.profiler.end_step()
        self._callbacks.call_hook("on_step_end", self)

    def transform_batch(self, batch: Batch) -> Batch:
        return self._callbacks.transform_batch(self, batch)

    def before_optimizer_step(self, grad_norm: Tensor | None) -> None:
        self.grad_norm = grad_norm
        self._seed_user_code("update", self.state.step)
        self._callbacks.call_hook("before_optimizer_step", self)

    def validate(self) -> dict[str, float]:
        """The state changes only at the end, as StopRequested can be raised before."""
        state = self.state
        self.logger.collect_totals()
        with self._time_phase("evaluation"):
            is_last = state.step == self.plan.step_count
            validation, test = self.evaluator.end_epoch(self.eval_model, is_last)
        if validation:
            state.record_validation(validation, self.config)
            epoch = state.step / self.plan.steps_per_epoch
            state.is_pruned = (
                self.config.prune
                and not is_last
                and self.context.run_on_main(
                    partial(should_prune, self.checkpoints, self.config, epoch, validation)
                )
            )
        scores = (
            add_prefix("test_", test) | add_prefix("val_", validation) | self.logger.end_epoch()
        )
        self._seed_user_code("validation", state.step)
        self._callbacks.call_hook("on_validation", self, dict(scores))
        return scores

    def test(self) -> Metrics:
        self.load_best_weights()
        with self._time_phase("evaluation"):
            metrics = self.evaluator.test(self.eval_model)
        self._wait_for_save()
        scores = add_prefix(SPLIT_PREFIXES[self.evaluator.splits.final_name], metrics.compute())
        self.logger.check_finite(*scores.values())
        # The run is not finished until this has succeeded on every rank.
        self.context.run_on_all(partial(self._callbacks.call_hook, "on_train_end", self, scores))
        return metrics

    def log(self, name: str, value: float | Tensor) -> None:
        """For callbacks. The next row of metrics.jsonl has its mean over steps and ranks."""
        self.logger.log_value(name, value)

    def save(self) -> None:
        """Every rank calls this, and rank 0 writes."""
        if self._last_saved != (self.state.step, self.state.logged_step):
            with self._time_phase("saving"):
                self.logger.collect_totals()
                self.load_best_weights()
                state = self.state_dict()
                self.context.run_on_main(lambda: self._write_checkpoint(state))
            self._last_saved = self.state.step, self.state.logged_step
        self.preemption.mark_saved()

    def state_dict(self) -> dict[str, Any]:
        """`model` holds the evaluated weights. The live or average ones are added if distinct."""
        others = {n: m.state_dict() for n, m in self._models.items() if m is not self.eval_model}
        plugins = self.builder.plugins
        return {
            "model": self.eval_model.state_dict(),
            **others,
            "optimizer": get_optimizer_state_dict(self.optimizer, self.train_step.parameters),
            "scaler": get_state(self.builder.runtime.accelerator.scaler),
            "plugins": gather_states(plugins, self.context) if self.metadata.plugins else [],
            "trained_on": self._trained_keys,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, model in self._models.items():
            model.load_weights(state.get(name, state["model"]), "the checkpoint")
            model.temperature = self.metadata.temperature
        load_optimizer_state_dict(self.optimizer, self.train_step.parameters, state["optimizer"])
        restore_state(self.builder.runtime.accelerator.scaler, state["scaler"] or None)
        if state.get("plugins"):
            restore_states(self.builder.plugins, state["plugins"], self.context)
        self._last_saved = self.state.step, self.state.logged_step

    def load_best_weights(self) -> None:
        """With early stopping, a run's result is the weights with the best validation score."""
        is_due = self.config.patience and self.metadata.is_finished
        if not is_due or self.state.best_step == self.state.step:
            return
        if best := self.context.run_on_main(lambda: self.checkpoints.read_best(self.state)):
            self.eval_model = copy.deepcopy(self.eval_model)
            self.eval_model.load_state_dict(best.state["model"])
            self.eval_model.temperature = best.metadata.temperature

    def _print_initial_scores(self) -> None:
        scores = self.builder.task.format_scores(
            self.evaluator.test(self.eval_model).compute_headline()
        )
        split = self.evaluator.splits.final_name
        self.logger.display.print_lines(f"{split} {scores} before fine-tuning")

    def _start_stage(self, index: int) -> None:
        self.train_step = self.builder.build_step(index, self.state.step, hooks=self)
        self._run_step = wrap_train_step(self.train_step, self.builder.execution)
        self._peak_rate = self.config.optimizers[index].lr or 0
        self.preemption.reset_interval()

    def _write_row(self, scores: dict[str, float]) -> None:
        def predict_watched() -> list[list[Any]]:
            with self._time_phase("evaluation"):
                return self.evaluator.predict_watched(self.eval_model)

        if not (schedule := self.train_step.schedule).plugin:
            self.state.lr = self._peak_rate * schedule.compute_factor(self.state.step - 1)
        self.logger.write_row(scores, predict_watched)

    def _wait_for_save(self) -> None:
        with self._time_phase("saving"):
            self.context.run_on_main(self.checkpoints.wait_for_save)

    def _write_checkpoint(self, state: dict[str, Any]) -> None:
        # Not the buffers, where a mask may be infinite.
        sums = [each.detach().sum().double() for each in self.train_step.parameters.values()]
        self.logger.check_finite(float(torch.stack(sums).sum()))
        self.metadata.temperature = self.eval_model.temperature
        self.state.seconds = self.logger.get_seconds() if self.state.step else 0
        self.checkpoints.save(Checkpoint(self.metadata, state))

    def _seed_user_code(self, *purpose: object) -> None:
        """Code that changes the weights must draw the same numbers on every rank."""
        if self._runs_user_code:
            seed_generators(derive_seed(self.config.seed, *purpose), [self.context.generator])
