"""One launch of a run: find its state, build its trainer, and record how it ended."""

import os
import signal
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from digits.checkpoint.manager import CheckpointManager
from digits.checkpoint.run_directory import Row, RunDirectory, format_resume_hint, generate_run_dir
from digits.config.path_redaction import redact_message_paths
from digits.data.sources.catalog import get_public_name
from digits.data.splits import count_overlap, warn_about_overlaps
from digits.distributed import hardware, signals
from digits.distributed.context import DistributedContext, open_distributed_context
from digits.distributed.environment import Launch
from digits.distributed.preemption import PreemptionHandler
from digits.distributed.seeding import preserve_generators
from digits.distributed.signals import StopRequested
from digits.errors import UserError, summarize_error
from digits.inference.report_data import collect_report_data
from digits.scores import SPLIT_PREFIXES, format_final_score
from digits.speed.runtime import retain_freed_memory, tune_process
from digits.tasks import Metrics
from digits.tracking.tracker import Tracker, has_unsent_data
from digits.training.agreement import check_ranks_agree
from digits.training.builder import StepBuilder
from digits.training.display import Display, warn_about_small_batch
from digits.training.evaluator import Evaluator
from digits.training.logger import MetricsLogger, add_prefix
from digits.training.profiling import NoProfiler, Profiler
from digits.training.request import Request
from digits.training.resuming import resume_run
from digits.training.starting import InitialState, start_run
from digits.training.trainer import Trainer


class RunOutcome(NamedTuple):
    run_directory: RunDirectory
    signal_number: int = 0  # Of the signal that stopped the run, if one did.


@tune_process()
def run_job(
    request: Request, launch: Launch, tracker: Tracker, draws_report: bool = True
) -> RunOutcome:
    """Only rank 0 accesses the run directory, so the nodes need not share a file system."""
    requested = request.build_config()
    profiler = Profiler() if requested.profile else NoProfiler()
    timer = partial(profiler.time_phase, "communication")
    with (
        open_distributed_context(launch, requested.device, timer) as context,
        preserve_generators(context.generator),
    ):
        check_ranks_agree(requested, context)
        context.run_on_main(tracker.check_settings)
        run_dir = context.run_on_main(
            lambda: requested.run_dir or generate_run_dir(request.settings.recipe)
        )
        with closing(CheckpointManager(Path(run_dir).expanduser())) as manager:
            try:
                if saved := context.run_on_main(manager.acquire_lock):
                    initial = resume_run(request, saved, manager, context)
                else:
                    initial = start_run(request, manager.path, context)
            except StopRequested as stop:  # While decoding the data. There is nothing to save.
                return RunOutcome(manager, stop.signal_number)
            trainer = build_trainer(initial, manager, context, profiler)
            with closing(trainer.builder.loader), closing(trainer.logger.display):
                signal_number = _run_trainer(trainer, initial, tracker)
                if draws_report and context.is_main and not manager.report_file.exists():
                    tracker.finish_logging()
                    _draw_report(manager, trainer.logger.display)
            if request.network is not None and trainer.eval_model is not trainer.model:
                trainer.model.load_state_dict(trainer.eval_model.state_dict())
            return RunOutcome(manager, signal_number)


def build_trainer(
    initial: InitialState,
    manager: CheckpointManager,
    context: DistributedContext,
    profiler: NoProfiler,
) -> Trainer:
    config = initial.metadata.config
    runtime = context.create_runtime(config)
    _check_host_memory(initial, context)
    builder = StepBuilder(initial, context, runtime, profiler)
    preemption = PreemptionHandler(context, config.checkpoints.seconds)
    evaluator = Evaluator(initial, builder, preemption)
    logger = MetricsLogger(initial, builder, manager, Display(initial, context.is_main))
    trainer = Trainer(initial, builder, evaluator, logger, manager, preemption)
    initial.checkpoint_state.clear()  # The trainer has its own copies.
    return trainer


def _check_host_memory(initial: InitialState, context: DistributedContext) -> None:
    """A GPU raises an error when it is full, but the host's OOM killer gives no message."""
    config = initial.metadata.config
    batch_size = min(int(config.batch_size), len(initial.splits.train))
    microbatch_size = batch_size / context.world_size / config.accumulate
    # The sum of all activations overestimates the peak, hence the division by 3.
    byte_count = microbatch_size * sum(initial.model.activation_bytes) / 3
    if context.device.type == "cpu" and byte_count > hardware.get_device_memory(context.device):
        raise UserError(
            f"a batch needs over {byte_count / 2**30:.0f} GB: raise accumulate, or lower batch_size"
        )


def _run_trainer(trainer: Trainer, initial: InitialState, tracker: Tracker) -> int:
    context, manager, metadata = trainer.context, trainer.checkpoints, trainer.metadata
    is_public, run_info = bool(get_public_name(trainer.config.data.source)), _get_run_info(trainer)
    if metadata.is_finished and context.run_on_main(lambda: _confirm_finished(trainer)):
        trainer.load_best_weights()
        if context.is_main and has_unsent_data(manager):  # Describe the launch that trained.
            run_info = {k: v for k, v in manager.read_summary().items() if k in run_info}
            tracker.start_logging(manager, metadata.wandb_id, run_info, is_public)
        return 0

    context.run_on_main(lambda: manager.rewind(metadata))
    trainer.save()  # A new run's step 0.
    tracker.start_logging(manager, metadata.wandb_id, run_info, is_public)
    trainer.logger.display.print_header(trainer.builder)
    if context.device.type == "cuda":
        warn_about_small_batch(trainer.config, trainer.model, context.world_size)
    warn_about_overlaps(initial.splits, initial.trained_keys)
    trace_file = manager.trace_file if context.is_main else None
    with signals.catch_signals(signal.SIGINT):  # Until now, Ctrl-C had nothing to save.
        try:
            with (
                retain_freed_memory(),
                trainer.builder.profiler.profile_run(context.device, trace_file),
            ):
                result = trainer.train()
        except Exception as error:
            if context.is_main:  # So that a comparison can show that this run failed.
                with suppress(UserError, OSError, IndexError):
                    cause = redact_message_paths(summarize_error(error))
                    with suppress(UserError):
                        manager.wait_for_save()
                    manager.write_summary(_build_summary(trainer) | {"error": cause}, None)
            raise
        trainer.logger.display.close()
        context.run_on_main(lambda: _write_results(trainer, initial, result))
    return result.signal_number if isinstance(result, StopRequested) else 0


def _confirm_finished(trainer: Trainer) -> bool:
    """Whether a run that has taken all its steps also has its summary and report data."""
    manager, step = trainer.checkpoints, trainer.state.step
    summary = manager.read_summary()
    if not (summary["finished"] and summary["steps"] == step and manager.read_report_data()):
        return False
    score = format_final_score(summary)
    hint = "" if step < trainer.plan.step_count else "; raise epochs to train on"
    trainer.logger.display.print_lines(f"{manager.path} is already finished, at {score}{hint}")
    if not manager.has_valid_config():
        manager.write_config(trainer.metadata)
    return True


def _get_run_info(trainer: Trainer) -> Row:
    info = {
        "world_size": trainer.context.world_size,
        "threads": trainer.builder.runtime.threads,
        "device": trainer.context.device.type,
        "precision": trainer.builder.runtime.precision,
        "parameters": trainer.eval_model.count_parameters(),
        "version": trainer.metadata.version,
        "data_fingerprint": trainer.metadata.data.fingerprint,
        "plugins": trainer.metadata.plugins,
    }
    return info | ({"slurm_job_id": job} if (job := os.environ.get("SLURM_JOB_ID")) else {})


def _build_summary(trainer: Trainer) -> Row:
    manager, state = trainer.checkpoints, trainer.state
    summary = {
        "finished": False,
        "steps": state.step,
        "train_seconds": round(trainer.logger.get_seconds(), 4),
        "checkpoint": str(manager.list_checkpoints()[0].relative_to(manager.path)),
        **_get_run_info(trainer),
    }
    if trainer.metadata.is_pruned:
        summary["pruned"] = True
    if monitor := trainer.config.monitor:
        summary["monitor"] = monitor
    if state.best_step is not None:
        if "accuracy" in trainer.logger.score_names:
            summary["best_val_accuracy"] = state.best_accuracy
        else:
            summary["best_val_loss"] = state.best_loss
        if monitor:
            summary[f"best_val_{monitor}"] = state.best_score
        best_path = manager.get_checkpoint_path(state.best_step)
        summary["best_checkpoint"] = str(best_path.relative_to(manager.path))
    return summary


def _write_results(
    trainer: Trainer, initial: InitialState, result: Metrics | StopRequested
) -> None:
    manager, state, builder = trainer.checkpoints, trainer.state, trainer.builder
    summary, print_lines = _build_summary(trainer), trainer.logger.display.print_lines
    print_lines(*builder.profiler.format_table())
    if isinstance(result, StopRequested):
        manager.write_summary(summary | {"stopped_by": str(result)}, None)
        suffix = "" if result.signal_number else " and no stop_at_step"
        print_lines(
            f"stopped by {result} and saved at step {state.step:,}",
            format_resume_hint(manager.path) + suffix,
        )
        return
    splits = initial.splits
    overlap_count = count_overlap(splits.final.dataset, initial.trained_keys)
    final_scores = result.compute()
    results = final_scores | {"count": result.count, "seen_in_training": overlap_count}
    summary |= {"finished": True, **add_prefix(SPLIT_PREFIXES[splits.final_name], results)}
    model = trainer.evaluator.create_batched_model(trainer.eval_model)
    spec = trainer.metadata.input_spec
    manager.write_summary(summary, collect_report_data(model, spec, builder.loader, splits, result))
    if trainer.metadata.is_pruned:
        print_lines(f"pruned at step {state.step:,}, as it is behind the sweep's median")
    elif state.step < trainer.plan.step_count:
        print_lines(f"stopped early, keeping the weights of step {state.best_step:,}")
    headline = result.compute_headline()
    if monitor := trainer.config.monitor:
        headline[monitor] = final_scores[monitor]
    scores = builder.task.format_scores(headline)
    print_lines(f"{splits.final_name} {scores} after {summary['train_seconds']:.1f} s")


def _draw_report(directory: RunDirectory, display: Display) -> None:
    if report_data := directory.read_report_data():
        from digits.report.single import draw_report  # Other ranks and stops need no matplotlib.

        draw_report(directory, report_data, directory.path)
        display.print_lines(f"the run is in {directory.path}; open {directory.report_file}")
