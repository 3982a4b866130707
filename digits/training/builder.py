"""The components that last for a whole run, and the `TrainStep` of each stage."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from digits.checkpoint.migrations import get_run_options
from digits.checkpoint.run_data import create_training_loader
from digits.distributed.context import DistributedContext, Runtime
from digits.distributed.ranks import SINGLE_PROCESS
from digits.distributed.seeding import seed_generators
from digits.errors import UserError
from digits.models.batch_norm import convert_batch_norm
from digits.optim.ema import EMA
from digits.optim.freezing import select_trained_parameters
from digits.optim.optimizers import OptimizerOptions, build_optimizer, needs_closure
from digits.optim.plan import Plan
from digits.optim.schedules import Schedule, build_schedule_plugin
from digits.speed.layers import optimize_layers
from digits.tasks.criterion import Criterion
from digits.training.callbacks import Callbacks
from digits.training.execution import choose_execution, should_pad_last_batch
from digits.training.profiling import NoProfiler
from digits.training.reducers import DDPReducer, FlatReducer, GradientReducer
from digits.training.starting import InitialState
from digits.training.step import StepHooks, TrainStep


class StepBuilder:
    def __init__(
        self,
        initial: InitialState,
        context: DistributedContext,
        runtime: Runtime,
        profiler: NoProfiler,
    ) -> None:
        metadata, train, device = initial.metadata, initial.splits.train.dataset, context.device
        self.config = config = metadata.config
        self.context, self.runtime, self.profiler = context, runtime, profiler
        self.task, self.plan = initial.task, Plan(config, len(train))
        self._run_options = get_run_options(metadata.data)

        self.model = model = initial.model.to(device)
        if not initial.checkpoint_state:  # Only rank 0 has read any pretrained weights.
            context.broadcast([*model.parameters(), *model.buffers()])
        optimize_layers(model.network, config)
        on_gpu = device.type == "cuda"
        model.network = convert_batch_norm(model.network, config, context.world_size, on_gpu)
        self.ema = EMA(model, config.average) if config.average else None
        self.execution = choose_execution(config, model, self.plan, context, runtime)
        self._head_names, self._matrix_names = self._run_options.find_parameter_roles(model)
        self._trained_names = [
            select_trained_parameters(model.network, self._head_names, stage.freeze)
            for stage in self.plan.stages
        ]

        seed_generators(config.seed)  # For any plug-in that draws numbers as it is built.
        teacher = None
        if initial.teacher:
            teacher = initial.teacher.create_forward(device, runtime.accelerator.autocast)
        self.criterion = Criterion(self.task, config, train.targets, device, teacher)
        self.schedule_plugin = build_schedule_plugin(config.schedule)
        self.callbacks = Callbacks(config.callbacks)
        pads_last_batch = should_pad_last_batch(config, device)
        self.loader = create_training_loader(metadata, train, device, context, pads_last_batch)
        self.totals = torch.zeros(len(initial.score_names), dtype=torch.float64, device=device)

    @property
    def plugins(self) -> dict[str, Any]:
        """The user's objects that may have state, by their names in a checkpoint."""
        callbacks = {f"callback_{n}": each for n, each in enumerate(self.callbacks.instances)}
        return {"loss": self.criterion.criterion, "schedule": self.schedule_plugin, **callbacks}

    def build_step(self, stage_index: int, step: int, hooks: StepHooks) -> TrainStep:
        """DDP reduces only what was trainable when it wrapped, so each stage wraps anew."""
        config, model, context = self.config, self.model, self.context
        accelerator, settings = self.runtime.accelerator, config.optimizers[stage_index]
        model.zero_grad()
        for name, parameter in model.network.named_parameters():
            parameter.requires_grad_(name in self._trained_names[stage_index])
        loss_parameters = dict(self.criterion.named_parameters("task"))
        named = dict(model.network.named_parameters()) | loss_parameters
        parameters: dict[str, Tensor] = {n: p for n, p in named.items() if p.requires_grad}

        is_flat = self.execution.is_captured and context.world_size > 1
        # The user's callbacks and optimizers expect the rate to be a float.
        sees_optimizer = bool(config.callbacks) or not settings.is_built_in
        options = OptimizerOptions(
            muon_dtype=torch.bfloat16 if self.runtime.precision == "bf16" else torch.float32,
            muon_ranks=SINGLE_PROCESS if is_flat else context,
            has_unit_row_muon=self._run_options.has_unit_row_muon,
            network=model.network if self._run_options.passes_network_to_optimizer else None,
            decays_vectors=self._run_options.decays_vectors,
        )
        head_names = self._head_names | loss_parameters.keys()
        optimizer = build_optimizer(settings, parameters, head_names, self._matrix_names, options)
        if needs_closure(optimizer) and (accelerator.scaler or config.clip):
            raise UserError(f"{settings.name} computes its own gradients: it takes no clip or fp16")
        # Accelerate unscales before clipping only for a prepared optimizer. The wrapper is not
        # kept, as its `step` would make an MLP's step a third slower.
        if accelerator.scaler:
            accelerator.prepare_optimizer(optimizer, device_placement=False)

        # Moving the model to Accelerate's `cpu:0` would replace the optimizer's tensors.
        # `evaluation_mode` only leaves out DDP.
        module = accelerator.prepare_model(
            _TrainedModule(model, self.criterion), device_placement=False, evaluation_mode=is_flat
        )
        reducer = FlatReducer(parameters) if is_flat else GradientReducer()
        if isinstance(ddp := getattr(module, "_orig_mod", module), DistributedDataParallel):
            self.profiler.time_ddp(ddp)
            reducer = DDPReducer(ddp, parameters)
        schedule = Schedule(
            config.schedule,
            self.schedule_plugin,
            optimizer,
            self.plan.get_stage_steps(stage_index),
            self.plan.stages[stage_index].lr_scale,
            settings.lr or 0,
            has_tensor_rates=not sees_optimizer,
        )
        has_sync_norm = any(isinstance(layer, nn.SyncBatchNorm) for layer in model.modules())
        return TrainStep(
            counter=torch.full((), step, device=context.device),
            totals=self.totals,
            config=config,
            loader=self.loader,
            module=module,
            task=self.task,
            criterion=self.criterion,
            parameters=parameters,
            reducer=reducer,
            optimizer=optimizer,
            schedule=schedule,
            ema=self.ema,
            hooks=hooks if sees_optimizer else None,
            accelerator=accelerator,
            context=context,
            profiler=self.profiler,
            min_images=1 if has_sync_norm else 2,  # Filler would enter every rank's statistics.
            needs_closure=needs_closure(optimizer),
        )


class _TrainedModule(nn.Module):
    """Accelerate wraps this in DDP and patches autocast into it, so the model stays unpatched."""

    def __init__(self, model: nn.Module, criterion: Criterion) -> None:
        super().__init__()
        self.model, self.criterion = model, criterion

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images)
