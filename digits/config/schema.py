"""Every config key, with its default, its range and its `--help` description."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat, model_validator

from digits.config.sections import Section, TaggedSection, UnusedKeyRules, key
from digits.config.types import (
    IMPORT_PATH,
    OBJECT_PREFIX,
    Arguments,
    AutoFlag,
    AutoFraction,
    Choice,
    ClassWeights,
    ColumnList,
    Count,
    Flag,
    Fraction,
    ImageSize,
    ListOf,
    NonNegative,
    Nullable,
    OptionalName,
    Pixels,
    Width,
    map_off_to,
    normalize_model_name,
    require_name,
)

DEFAULT_LEARNING_RATES = {"sgd": 0.05, "adam": 0.001, "adamw": 0.001, "muon": 0.05}
SCHEDULES = ("constant", "linear", "cosine")
RESNETS = ("resnet18", "resnet50")
# The keys that each task cannot use. `custom` is any task given by import path.
UNUSED_KEYS_BY_TASK: dict[str, list[str]] = {
    "classification": [],
    "multilabel": ["loss.class_weights"],
    "custom": ["loss.class_weights"],
    "ctc": [
        *("model.mirror", "model.normalize", "data.prepare", "data.size", "data.channels"),
        *("data.train_size", "data.crop_pct", "data.stratify", "distill.teacher"),
        *("augment.flip", "augment.flip_vertical", "augment.crop", "augment.resized_crop"),
        *("augment.mixup", "augment.cutmix", "augment.rand_augment", "augment.erase"),
        *("loss.name", "loss.args", "loss.class_weights"),
    ],
}
DEFAULT_TASK = "classification"
TaskName = Annotated[str, require_name("classification", "multilabel", "ctc")]


def is_import_path(name: str) -> bool:
    return bool(IMPORT_PATH.fullmatch(name)) and not name.startswith(OBJECT_PREFIX)


class Conv(Section):
    channels: Width = key(..., "output channels")
    kernel: int = key(3, "kernel size", gt=0, le=1024)
    stride: int = key(1, "stride", gt=0, le=1024)
    padding: int = key(0, "zero padding", ge=0, le=64)
    pool: Flag = key(False, "follow with a 2x2 max-pool")
    residual: Flag = key(False, "add the layer's input to its output")
    init: Choice[Literal["random", "identity", "whitening"]] = key(
        "random", "initial filters: random, identity, or whitening (first layer only; frozen)"
    )


def _get_model_kind(name: Any) -> str:
    name = normalize_model_name(str(name))
    if name.startswith(OBJECT_PREFIX):
        return "object"
    if name.startswith("timm/"):
        return "timm"
    return "resnet" if name in RESNETS else "custom" if ":" in name else name


class Model(TaggedSection):
    variants: ClassVar = {}
    name: Annotated[str, BeforeValidator(normalize_model_name)] = key(
        "sequential", "sequential, reader, resnet18, resnet50, timm/NAME, or module:Class"
    )
    task: TaskName = key(DEFAULT_TASK, "classification, multilabel, ctc, or module:Class")
    views: Flag = key(False, "predict from five shifted views (test-time augmentation)")
    mirror: Flag = key(False, "predict from the mirror image too (test-time augmentation)")

    @property
    def kind(self) -> str:
        return _get_model_kind(self.name)

    @property
    def task_name(self) -> str:
        """The effective task: a reader always uses ctc, and no other built-in model can."""
        if self.kind == "reader":
            return "ctc"
        is_supported = self.task != "ctc" or self.kind in ("custom", "object")
        return self.task if is_supported else DEFAULT_TASK

    def find_unused_keys(self) -> UnusedKeyRules:
        if self.task != self.task_name:
            yield ["task"], "name", f", which does not support {self.task}"


_NORMALIZE = key(False, "sequential and custom: standardise each input channel")
_MODEL_ARGS = key({}, "timm and custom: keyword arguments of the model")


class SequentialModel(Model, kinds=["sequential"]):
    convs: ListOf[Conv] = key([], "sequential: convolutional layers")
    global_pool: Annotated[Choice[Literal["max", "average", "none"]], map_off_to("none")] = key(
        "none", "sequential: max or average over the last feature map, or none"
    )
    hidden: ListOf[Width] = key([128], "sequential: dense layer sizes")
    activation: Annotated[
        Choice[Literal["relu", "sigmoid", "tanh", "gelu", "none"]], map_off_to("none")
    ] = key("relu", "sequential: relu, sigmoid, tanh, gelu or none")
    batch_norm: Flag = key(False, "sequential: batch norm in every hidden layer")
    dropout: Fraction = key(0, "sequential: dropout after each dense hidden layer")
    normalize: Flag = _NORMALIZE

    def find_unused_keys(self) -> UnusedKeyRules:
        yield from super().find_unused_keys()
        if not self.convs:
            yield ["global_pool"], "convs", ""
        if not self.hidden:
            keys = ["dropout"] if self.convs else ["activation", "batch_norm", "dropout"]
            yield keys, "hidden", ""


class ReaderModel(Model, kinds=["reader"]):
    # Format 2 stores a reader's task as `classification`.
    task: Annotated[TaskName, AfterValidator(lambda v: "ctc" if v == DEFAULT_TASK else v)] = "ctc"
    channels: ListOf[Width] = key(
        [16, 32, 64, 128], "reader: channel counts of the four stages", min_length=4, max_length=4
    )
    depth: int = key(1, "reader: residual layers per stage", gt=0, le=32)


class ResNetModel(Model, kinds=["resnet"]):
    weights: Nullable[str] = key(
        None, "resnet and timm: a Hugging Face name, a file or none; timm's own by default"
    )
    size: Choice[Nullable[Annotated[int, Field(ge=28, le=1024)] | Literal["auto"]]] = key(
        "auto", "resnet and timm: side length to which the input is resized, or none"
    )


class TimmModel(ResNetModel, kinds=["timm"]):
    args: Arguments = _MODEL_ARGS

    @model_validator(mode="before")
    @classmethod
    def _set_default_weights(cls, tree: Any) -> Any:
        return {"weights": normalize_model_name(tree["name"])} | tree


class ObjectModel(Model, kinds=["object"]):
    normalize: Flag = _NORMALIZE


class CustomModel(ObjectModel, kinds=["custom"]):
    args: Arguments = _MODEL_ARGS


class Data(Section):
    source: str = key("mnist", "data set name, directory, file, glob of shards, or module:function")
    args: Arguments = key({}, "custom: keyword arguments of the source function")
    image_column: OptionalName = key(None, "tables and shards: image column name, first or last")
    label_column: ColumnList = key(None, "label column name, first, last, or tags as a,b,c")
    group_column: OptionalName = key("auto", "column whose groups stay in one split, or none")
    prepare: Choice[Literal["auto", "ink", "resize", "crop"]] = key(
        "auto", "ink for handwriting, crop for photos, resize to stretch, or auto"
    )
    size: ImageSize = key(None, "side length, or height and width; by default the data's")
    train_size: ImageSize = key(None, "crop: the size of the training crops; by default data.size")
    crop_pct: Nullable[PositiveFloat] = key(
        None, "crop: fraction of the side kept in evaluation; by default the model's", ge=0.1, le=2
    )
    channels: Choice[Literal["auto", "grey", "colour"]] = key("auto", "grey, colour or auto")
    limit: Nullable[Count] = key(None, "train on a seeded subset of this many images")
    test: AutoFraction = key(
        None, "fraction held out for the test; by default 0.1 if no split is given"
    )
    validation: Fraction = key(0, "fraction of the training set held out for validation")
    stratify: Flag = key(False, "hold out exactly these fractions of every class")
    folds: Nullable[int] = key(None, "cross-validation: the number of folds", ge=2, le=1000)
    fold: int = key(0, "cross-validation: the fold to validate on, from 0", ge=0)
    seed: int = key(0, "seed of the subset and the splits", ge=0, lt=2**32)
    rehearse: Nullable[str] = key("auto", "init_from: source for missing classes; none drops them")
    check_labels: Flag = key(True, "refuse labels that appear to be corrupted or mistyped")
    stream: AutoFlag = key("auto", "read from disk; auto if the data is too large for the device")
    workers: Nullable[int] = key(
        None,
        "workers that prefetch streamed data; by default one per thread, up to 16",
        ge=0,
        le=256,
    )

    def find_unused_keys(self) -> UnusedKeyRules:
        if not is_import_path(self.source):
            yield ["args"], "source", ""
        yield ["validation" if self.folds else "fold"], "folds", ""


class Augment(Section):
    flip: Flag = key(False, "flip each image horizontally in alternate epochs")
    flip_vertical: Flag = key(False, "flip each image vertically with probability 0.5")
    crop: Annotated[int, map_off_to(0)] = key(0, "random crop padding, in pixels", ge=0, le=512)
    resized_crop: Fraction = key(0, "minimum area fraction of a resized crop; 0 is off")
    rotate: NonNegative = key(0, "maximum rotation, in degrees", le=180)
    scale: Fraction = key(0, "maximum relative change of width and of height")
    shear: Fraction = key(0, "maximum shear, as a slope")
    shift: Pixels = key(0, "maximum translation, in pixels")
    elastic: Pixels = key(0, "maximum elastic displacement, in pixels")
    brightness: Fraction = key(0, "maximum relative change of brightness")
    contrast: Fraction = key(0, "maximum relative change of contrast")
    saturation: Fraction = key(0, "maximum relative change of saturation")
    hue: NonNegative = key(0, "maximum hue shift, in turns", le=0.5)
    rand_augment: NonNegative = key(0, "magnitude of RandAugment, up to 10; 0 is off", le=10)
    erase: Fraction = key(0, "probability of erasing a random rectangle")
    mixup: NonNegative = key(0, "alpha of mixup's beta distribution; 0 is off", le=100)
    cutmix: NonNegative = key(0, "alpha of CutMix's beta distribution; 0 is off", le=100)
    thickness: Fraction = key(0, "handwriting: maximum strength of stroke erosion or dilation")
    flourish: Fraction = key(0, "probability of an extra stroke on a handwritten 1, 6, 7 or 9")

    @property
    def mixes_images(self) -> bool:
        return bool(self.mixup or self.cutmix)


class Loss(Section):
    name: Annotated[str, require_name("cross_entropy", "bce")] = key(
        "cross_entropy", "cross_entropy, bce, or module:object"
    )
    args: Arguments = key({}, "custom: keyword arguments of the loss")
    class_weights: ClassWeights = key([], "balanced, or one weight per class in header order")
    target_threshold: Fraction = key(0, "bce: round mixed targets above this up to 1; 0 is off")

    def find_unused_keys(self) -> UnusedKeyRules:
        if self.name != "bce":
            yield ["target_threshold"], "name", ""
        if not is_import_path(self.name):
            yield ["args"], "name", "; see loss.class_weights"


class Distill(Section):
    teacher: Nullable[str] = key(None, "run, checkpoint or timm/NAME whose outputs are also learnt")
    weight: PositiveFloat = key(0.5, "the teacher's fraction of the loss", le=1)
    temperature: PositiveFloat = key(2, "divisor of both models' logits in that loss", le=100)

    def find_unused_keys(self) -> UnusedKeyRules:
        return [] if self.teacher else [(["weight", "temperature"], "teacher", "")]


def _get_optimizer_kind(name: Any) -> str:
    return str(name).lower() if str(name).lower() in DEFAULT_LEARNING_RATES else "custom"


class Optimizer(TaggedSection):
    variants: ClassVar = {}
    name: Annotated[str, require_name(*DEFAULT_LEARNING_RATES)] = key(
        "sgd", "sgd, adam, adamw, muon, or module:Class"
    )
    lr: PositiveFloat | None = key(
        None, "peak learning rate; by default 0.05, 0.001 for Adam, or a custom class's default"
    )

    @property
    def is_built_in(self) -> bool:
        return self.name in DEFAULT_LEARNING_RATES

    @model_validator(mode="before")
    @classmethod
    def _set_default_lr(cls, tree: Any) -> Any:
        if isinstance(tree, dict) and str(tree.get("lr")).lower() in ("none", "null"):
            return tree | {"lr": DEFAULT_LEARNING_RATES.get(str(tree.get("name", "sgd")).lower())}
        return tree


class BuiltInOptimizer(Optimizer):
    momentum: Fraction = key(0.9, "momentum, or Adam's first beta")
    weight_decay: NonNegative = key(0, "weight decay, except of biases and norms")
    layer_decay: PositiveFloat = key(1, "timm: each layer's rate relative to the next one's", le=1)


class SGDOptimizer(BuiltInOptimizer, kinds=["sgd"]):
    nesterov: Flag = key(False, "sgd: use Nesterov momentum")

    def find_unused_keys(self) -> UnusedKeyRules:
        return [] if self.momentum else [(["nesterov"], "momentum", "")]


class AdamOptimizer(BuiltInOptimizer, kinds=["adam", "adamw"]):
    beta2: Fraction = key(0.999, "adam, adamw and muon: Adam's second beta")


class MuonOptimizer(AdamOptimizer, kinds=["muon"]):
    adam_lr: PositiveFloat = key(0.01, "muon: Adam's learning rate for head, biases and norms")


class CustomOptimizer(Optimizer, kinds=["custom"]):
    args: Arguments = key({}, "custom: keyword arguments of the optimiser")

    def find_unused_keys(self) -> UnusedKeyRules:
        yield self.model_extra or (), "name", "; its arguments go under {prefix}args"


OptimizerUnion = Annotated[Optimizer, Optimizer.create_union(_get_optimizer_kind)]


class Schedule(Section):
    name: Annotated[str, require_name(*SCHEDULES), map_off_to("constant")] = key(
        "constant", "constant, linear, cosine, or module:function; restarts in each stage"
    )
    warmup: Fraction = key(0, "fraction of each stage used for learning-rate warmup")
    warmup_steps: int = key(0, "steps of warmup in each stage, in place of a fraction", ge=0)
    min_lr: NonNegative = key(0, "linear and cosine: the rate at which the decay ends")
    args: Arguments = key({}, "custom: keyword arguments of the schedule")

    def find_unused_keys(self) -> UnusedKeyRules:
        if self.name in SCHEDULES:
            yield ["args"], "name", ""
        if self.name not in ("linear", "cosine"):
            yield ["min_lr"], "name", ""
        if self.warmup_steps:
            yield ["warmup"], "warmup_steps", ""


class Callback(Section):
    name: Annotated[str, require_name()] = key(..., "module:Class")
    args: Arguments = key({}, "keyword arguments of the class")

    @model_validator(mode="before")
    @classmethod
    def _expand_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value


class Stage(Section):
    epochs: Nullable[PositiveFloat] = key(None, "stage length; the last stage takes the remainder")
    freeze: ListOf[str] = key([], "body (all but the head), or module names")
    lr_scale: PositiveFloat = key(1, "learning-rate multiplier")
    optimizer: Nullable[OptimizerUnion] = key(None, "optimiser keys that differ in this stage")


class Checkpoints(Section):
    seconds: PositiveFloat = key(60, "save interval; epoch ends and stops also save")
    keep: int = key(2, "number kept, besides the best and final", ge=2)


class Wandb(Section):
    mode: Annotated[
        Choice[Literal["auto", "online", "offline", "disabled"]], map_off_to("disabled")
    ] = key("auto", "auto, online, offline or disabled")
    project: Nullable[str] = key(None, "project; by default wandb's own setting, or digits")
    entity: Nullable[str] = key(None, "team or user")
    name: Nullable[str] = key(None, "run name; by default WANDB_NAME or the directory name")
    group: Nullable[str] = key(None, "group of runs; by default WANDB_RUN_GROUP")
    tags: ListOf[str] = key([], "tags, such as a,b; by default WANDB_TAGS")
    images: Flag = key(False, "upload misclassified images of custom data too")
    artifact: Flag = key(False, "upload the final checkpoint")


class Config(Section):
    run_dir: OptionalName = key(None, "run directory; an existing run is resumed")
    seed: int = key(0, "seed of weights, sample order and augmentation", ge=0, lt=2**63)
    epochs: PositiveFloat = key(5, "run length; may be fractional", le=1e6)
    batch_size: Choice[Count | Literal["auto"]] = key(
        64, "images per step over all processes; auto is 64 on a GPU, 16 on a CPU"
    )
    eval_batch_size: Nullable[Count] = key(None, "evaluation batch size; default depends on model")
    accumulate: Count = key(1, "micro-batches per step (gradient accumulation)")
    label_smoothing: Fraction = key(0, "label smoothing")
    clip: NonNegative = key(0, "maximum gradient norm; 0 is off")
    average: Fraction = key(0, "decay of the weights' EMA; 0 is off")
    monitor: Annotated[OptionalName, AfterValidator(lambda v: v and v.removeprefix("val_"))] = key(
        None, "score that selects the best; by default accuracy, or loss"
    )
    monitor_mode: Choice[Literal["auto", "min", "max"]] = key(
        "auto", "min or max, for a monitored score of your own task"
    )
    patience: Nullable[Count] = key(None, "early stopping: epochs without improvement")
    prune: Flag = key(False, "in a sweep, stop a trial that falls behind the others")
    test_every_epoch: Flag = key(False, "also evaluate the test set after each epoch")
    init_from: Nullable[str] = key(None, "initialise the model from this run or checkpoint")
    stop_at_step: Nullable[int] = key(None, "save and exit at this step, schedule unchanged", ge=0)
    device: Choice[Literal["auto", "cpu", "cuda"]] = key("auto", "cpu, cuda, or auto to detect")
    precision: Annotated[Choice[Literal["auto", "fp32", "bf16", "fp16"]], map_off_to("fp32")] = key(
        "auto", "auto, fp32, bf16 or fp16"
    )
    threads: Nullable[int] = key(
        None, "CPU threads per process; by default the cores are divided equally", gt=0, le=1024
    )
    sync_batch_norm: AutoFlag = key("auto", "cross-GPU batch norm; auto if under 32 images each")
    unused_parameters: Flag = key(False, "allow unused parameters in distributed training")
    profile: Flag = key(False, "print a time breakdown and write a profiler trace")
    cuda_graph: AutoFlag = key(
        "auto", "replay the step as a CUDA graph; auto if the step is static"
    )
    capture: Flag = key(True, "on a CPU, trace and replay a small built-in model's step")
    compile: AutoFlag = key(False, "run the step through torch.compile; auto if the run is long")
    deterministic: Flag = key(True, "no allows faster kernels, giving up bit-identical resume")
    log_every: Count = key(50, "steps between rows of metrics.jsonl")
    model: Annotated[Model, Model.create_union(_get_model_kind)] = SequentialModel()
    data: Data = Data()
    augment: Annotated[Augment, map_off_to({})] = Augment()
    loss: Loss = Loss()
    distill: Distill = Distill()
    optimizer: OptimizerUnion = SGDOptimizer()
    schedule: Schedule = Schedule()
    callbacks: ListOf[Callback] = key([], "callbacks, as module:Class")
    stages: ListOf[Stage] = key([], "phases, each with a new optimiser")
    checkpoints: Checkpoints = Checkpoints()
    wandb: Wandb = Wandb()

    @property
    def optimizers(self) -> list[Optimizer]:
        """The optimizer of each stage."""
        return [stage.optimizer or self.optimizer for stage in self.stages or [Stage()]]

    def find_unused_keys(self) -> UnusedKeyRules:
        task = self.model.task_name
        cause = "model.name" if self.model.kind == "reader" else "model.task"
        yield UNUSED_KEYS_BY_TASK.get(task, UNUSED_KEYS_BY_TASK["custom"]), cause, ""
        if self.loss.target_threshold:
            yield ["label_smoothing"], "loss.target_threshold", ""
        if is_import_path(self.loss.name):
            yield ["label_smoothing"], "loss.name", "; use loss.args"
        if not self.monitor:
            yield ["monitor_mode"], "monitor", ""
        if not self.init_from and self.data.rehearse:
            yield ["data.rehearse"], "init_from", ""

    @model_validator(mode="before")
    @classmethod
    def _complete_stage_optimizers(cls, tree: Any) -> Any:
        """Merge `optimizer` into each stage's optimizer, unless their names differ."""
        base, stages = tree.get("optimizer", {}), tree.get("stages")
        if not (isinstance(base, dict) and isinstance(stages, list)):
            return tree

        def complete_stage(stage: Any) -> Any:
            overrides = stage.get("optimizer") if isinstance(stage, dict) else None
            name = str(base.get("name", "sgd")).lower()
            if isinstance(overrides, dict) and str(overrides.get("name", name)).lower() == name:
                return stage | {"optimizer": base | overrides}
            return stage

        return tree | {"stages": list(map(complete_stage, stages))}

    @model_validator(mode="after")
    def _validate_combinations(self) -> Self:
        if (size := self.batch_size) != "auto" and self.accumulate > size:
            raise ValueError(
                f"accumulate={self.accumulate} is more than the {size} images of batch_size"
            )
        if self.data.folds and self.data.fold >= self.data.folds:
            raise ValueError(f"data.fold counts from 0, so it must be below {self.data.folds}")
        if self.loss.name == "bce" and self.model.task_name != DEFAULT_TASK:
            raise ValueError(f"loss.name=bce is not for model.task={self.model.task_name}")
        if any(stage.epochs is None for stage in self.stages[:-1]):
            raise ValueError("stages: every stage except the last needs epochs")
        if self.stages and self.stages[-1].epochs is not None:
            raise ValueError("stages: the last stage cannot have epochs; set the top-level epochs")
        return self
