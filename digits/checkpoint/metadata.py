"""A checkpoint's metadata, which is enough to rebuild the model and find the data."""

from collections.abc import Mapping

from pydantic import BaseModel

from digits.config.schema import Config
from digits.data.split_rules import SplitRule
from digits.images.cropping import RandomCrop
from digits.images.spec import InputSpec
from digits.scores import check_monitor, get_score_sign


class TrainState(BaseModel):
    """A run's progress. With the components' state dicts, it is all that a resume needs."""

    step: int = 0
    logged_step: int = 0
    metrics_bytes: int = 0
    seconds: float = 0
    lr: float | None = None  # Of the last step.
    # The summed loss and scores, and then the image count: since the last row, and in this epoch.
    window: list[float] = []
    epoch: list[float] = []
    logged: dict[str, list[float]] = {}  # The sum and count of each of the callbacks' values.
    best_step: int | None = None
    best_accuracy: float = 0
    best_loss: float = 0
    best_score: float = 0  # Of `monitor`.
    stale_epochs: int = 0
    is_pruned: bool = False
    # The steps at which the run had finished before it was extended, with its `epochs` then.
    finishes: dict[int, float] = {}

    def record_validation(self, scores: Mapping[str, float], config: Config) -> None:
        """The loss breaks ties."""
        accuracy, loss = scores.get("accuracy", 0), scores["loss"]
        score, best, sign = accuracy, self.best_accuracy, 1
        if name := config.monitor:
            check_monitor(name, config.monitor_mode, scores)
            score, best, sign = (
                scores[name],
                self.best_score,
                get_score_sign(name, config.monitor_mode),
            )
        self.stale_epochs += 1
        if self.best_step is None or (sign * score, -loss) > (sign * best, -self.best_loss):
            self.best_step, self.stale_epochs = self.step, 0
            self.best_accuracy, self.best_loss, self.best_score = accuracy, loss, score


class DataRecord(BaseModel):
    fingerprint: str
    revision: int = 3  # Only `migrations.get_run_options` interprets it.
    split: SplitRule
    # How `data.rehearse` was read and split by the run that trained on it.
    rehearsal: SplitRule = SplitRule()
    flourishes: bool = False  # Whether `augment.flourish` applies to these images.
    crop: RandomCrop | None = None  # Of the training images, under `data.prepare=crop`.


class CheckpointMetadata(BaseModel):
    config: Config
    classes: list[str]
    input_spec: InputSpec
    data: DataRecord
    total_steps: int
    asked_stages: list[float]  # Their lengths in the settings, before any shrinking.
    wandb_id: str
    version: str  # Of digits.
    plugins: dict[str, str] = {}  # A digest of each plug-in's source, by its import path.
    teacher_checksum: int | None = None  # Of the weights of `distill.teacher`.
    temperature: float = 1
    state: TrainState = TrainState()

    @property
    def is_finished(self) -> bool:
        patience = self.config.patience
        is_stale = patience is not None and self.state.stale_epochs >= patience
        return self.state.step >= self.total_steps or is_stale or self.is_pruned

    @property
    def is_pruned(self) -> bool:
        return self.state.is_pruned and self.config.prune
