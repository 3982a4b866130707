"""Resuming a run from its checkpoint, provided that only the permitted settings have changed."""

from pathlib import Path
from typing import Any

from digits import __version__
from digits.checkpoint.file import Checkpoint, read_checkpoint
from digits.checkpoint.manager import CheckpointManager
from digits.checkpoint.metadata import CheckpointMetadata
from digits.checkpoint.migrations import get_run_options
from digits.checkpoint.run_data import get_trained_keys, reload_splits
from digits.config.keys import find_differences, is_mutable_on_resume
from digits.config.plugins import hash_plugin_sources, is_import_path
from digits.config.schema import Config
from digits.data.sources.catalog import get_public_name, resolve_typed_source
from digits.data.splits import collect_keys
from digits.distributed.context import DistributedContext
from digits.errors import UserError
from digits.optim.plan import Plan
from digits.tasks import get_task_class
from digits.terminal import log_warning
from digits.training import finetuning
from digits.training.distillation import load_teacher
from digits.training.inputs import set_default_crop_area
from digits.training.request import Request, replace_data
from digits.training.source_sharing import read_shared_sources
from digits.training.starting import InitialState, probe_task, set_default_rates


def resume_run(
    request: Request, saved: Checkpoint, manager: CheckpointManager, context: DistributedContext
) -> InitialState:
    config = _resolve_resume_config(request, saved.metadata, manager)
    _refuse_changes(saved.metadata.config, config)
    metadata = saved.metadata.model_copy(update={"config": config})
    task = context.run_on_all(lambda: get_task_class(config.model))(metadata.classes)
    options = get_run_options(metadata.data)
    # Sharing is a collective, so it cannot run within `reload_splits`, which may fail on one rank.
    shared = (
        read_shared_sources(request, context, config.data) if options.finds_label_files else None
    )
    if shared:
        config = finetuning.limit_epochs(request, config, shared)
        metadata = metadata.model_copy(update={"config": config})
    read_sources = (lambda *_, **__: shared) if shared else request.read_sources
    splits = context.run_on_all(lambda: reload_splits(metadata, task, read_sources))
    teacher = load_teacher(config, metadata.input_spec, metadata.classes, context)
    if (teacher.checksum if teacher else None) != metadata.teacher_checksum:
        raise UserError(f"distill.teacher is not the model that {config.run_dir} began with")
    train = splits.train.dataset
    plan = Plan(config, len(train))
    if config.epochs != saved.metadata.config.epochs:
        saved = _change_length(saved, config, plan, manager, context)

    plugins = context.run_on_all(lambda: hash_plugin_sources(config))
    _warn_about_code_changes(saved.metadata, plugins)
    changes = {"total_steps": plan.step_count, "version": __version__, "plugins": plugins}
    metadata = saved.metadata.model_copy(update={"config": config, **changes})
    model = context.run_on_all(lambda: saved.load_model(True, request.network)).train()
    keys = get_trained_keys(saved) if "trained_on" in saved.state else collect_keys(train)
    score_names = probe_task(task, model, train, metadata.config)
    return InitialState(metadata, task, splits, model, score_names, keys, teacher, saved.state)


def _resolve_resume_config(
    request: Request, saved: CheckpointMetadata, manager: CheckpointManager
) -> Config:
    """Each `auto` setting keeps the value that it was given at the start."""
    stored, config = saved.config, request.build_config()
    if config.init_from:
        config = finetuning.inherit_config(stored, request)
    config = set_default_crop_area(request, config, saved.input_spec)
    changes: dict[str, Any] = {"run_dir": str(manager.path)}
    if config.batch_size == "auto":
        changes["batch_size"] = stored.batch_size
    if config.model.size == "auto" and config.model.kind in ("resnet", "timm"):
        changes["model"] = config.model.model_copy(update={"size": stored.model.size})
    if request.settings.get_stage_lengths() == saved.asked_stages and config.stages:
        pairs = zip(config.stages, stored.stages or config.stages, strict=True)
        changes["stages"] = [new.model_copy(update={"epochs": old.epochs}) for new, old in pairs]
    if (
        stored.data.source == get_public_name(Path(config.data.source).name)
        and Path(config.data.source).parent == Path.cwd()
    ):
        config = replace_data(config, source=stored.data.source)  # A local path has appeared since.
    rehearse = config.data.rehearse
    if rehearse == "auto" and is_import_path(stored.data.rehearse or ""):
        raise UserError(
            f"this run needs your code: add data.rehearse={stored.data.rehearse} to import it"
        )
    if rehearse in ("auto", stored.data.rehearse):
        rehearse = stored.data.rehearse
    elif rehearse:
        rehearse = resolve_typed_source(rehearse)
    return set_default_rates(replace_data(config.model_copy(update=changes), rehearse=rehearse))


def _refuse_changes(stored: Config, config: Config) -> None:
    changed = [
        f"{name} ({old} to {new})" if len(f"{old}{new}") < 60 else name
        for name, (old, new) in find_differences(stored.model_dump(), config.model_dump()).items()
        if not is_mutable_on_resume(name)
    ]
    if changed:
        raise UserError(
            f"cannot resume {config.run_dir} with changes to {', '.join(changed)}: "
            "repeat its settings, or choose another run_dir"
        )


def _change_length(
    saved: Checkpoint,
    config: Config,
    plan: Plan,
    manager: CheckpointManager,
    context: DistributedContext,
) -> Checkpoint:
    """A run can be lengthened, shortened to a future step, or restored to an earlier finish."""
    metadata, state = saved.metadata, saved.metadata.state
    if (
        config.epochs < metadata.config.epochs
        and plan.get_stage_index(plan.step_count - 1) < len(plan.stages) - 1
    ):
        raise UserError(f"epochs={config.epochs:g} never reaches this run's last stage")
    if state.step < plan.step_count or (
        state.step == plan.step_count and state.step == metadata.total_steps
    ):
        if metadata.is_finished:
            state.finishes[state.step] = metadata.config.epochs  # That checkpoint is never pruned.
        return saved
    for step, epochs in state.finishes.items():
        if epochs == config.epochs:
            return context.run_on_main(lambda: _restore_finished_run(manager, step))  # noqa: B023
    earlier = "".join(f", or go back with epochs={epochs:g}" for epochs in state.finishes.values())
    raise UserError(
        f"cannot resume {config.run_dir} with epochs={config.epochs:g}, as it has done "
        f"{state.step / plan.steps_per_epoch:.4g}: ask for more{earlier}"
    )


def _restore_finished_run(manager: CheckpointManager, step: int) -> Checkpoint:
    finished = read_checkpoint(manager.get_checkpoint_path(step))
    archive = manager.archive_after(step)
    log_warning(f"going back to the finish at step {step:,}; the later training is in {archive}")
    return finished


def _warn_about_code_changes(stored: CheckpointMetadata, plugins: dict[str, str]) -> None:
    if stored.version != __version__:
        log_warning(f"this run was saved by digits {stored.version}, and this is {__version__}")
    for path, digest in plugins.items():
        if stored.plugins.get(path, digest) != digest:
            log_warning(f"the source of {path} has changed since this run was saved")
