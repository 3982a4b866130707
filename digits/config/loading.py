"""Merging config layers: defaults, the recipes in the `extends` chain, then overrides."""

import copy
import difflib
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from digits.config.keys import KEYS, assign_key, find_unused_settings, flatten_keys, reset_keys
from digits.config.parsing import Layer, parse_arguments, parse_file, parse_mapping
from digits.config.schema import RESNETS, Config, Model
from digits.config.types import OFF_VALUES, normalize_model_name
from digits.errors import UserError
from digits.files import path_exists, read_text

_PACKAGE = Path(__file__).parents[1]
# Parent of train.py, configs/ and slurm/: inside an installed package, or the repository root.
PROJECT_DIRECTORY = _PACKAGE / "project" if (_PACKAGE / "project").is_dir() else _PACKAGE.parent
REQUIRED = "???"
# The values that are assigned when a layer changes each selector key.
RESETS: dict[str, Layer] = {
    "optimizer.name": {"optimizer": {}},
    "model.name": {"model.args": {}},
    "loss.name": {"loss.args": {}},
    "schedule.name": {"schedule.args": {}},
    "data.source": {
        "data.args": {},
        "data.image_column": None,
        "data.label_column": None,
        "data.group_column": "auto",
    },
}
# Only a complete config, such as a run's config.yaml, sets all of these keys.
SAVED_CONFIG_KEYS = {"checkpoints.keep", "wandb.artifact", "model.views", "augment.flourish"}


def find_recipes() -> dict[str, Path]:
    """Map recipe names to paths. Recipes beside train.py or in ./configs replace packaged ones."""
    script = Path(sys.argv[0])
    script_directory = script.parent if script.name == "train.py" else Path()
    directories = [PROJECT_DIRECTORY, script_directory, Path()]
    paths = [path for each in directories for path in sorted(each.glob("configs/*.yaml"))]
    return {path.stem.lower(): path for path in paths}


def find_recipe(name: str, base_directory: Path = Path()) -> Path:
    recipes, path = find_recipes(), base_directory / Path(name).expanduser()
    if name.lower() in recipes:
        return recipes[name.lower()]
    if path_exists(path) and path.is_file():
        return path
    names = sorted(recipes)
    hint = _format_suggestion(name, names) or f"; the recipes are {', '.join(names)}"
    raise UserError(f"no recipe or file called {name}{hint}")


@dataclass(frozen=True)
class Settings:
    """Unvalidated layers of dotted keys: one per recipe file, then the overrides."""

    recipe: str
    layers: list[Layer]

    @classmethod
    def read(cls, recipe: str, overrides: Sequence[str] | Mapping[str, Any]) -> Settings:
        path = find_recipe(recipe)
        layers = _load_layers(path)
        if _is_in_run_directory(path):  # The run directory may have been copied or moved.
            layers[-1]["run_dir"] = str(path.parent)
        elif read_text(path).startswith(format_config_header(str(layers[-1].get("run_dir")))):
            del layers[-1]["run_dir"]  # A copy of a run's config.yaml starts a new run.
        if isinstance(overrides, Mapping):
            return cls(recipe, [*layers, parse_mapping(overrides)])
        return cls(recipe, [*layers, parse_arguments(overrides)])

    def is_overridden(self, key: str) -> bool:
        return _sets_key(self.layers[-1], key)

    def is_set(self, key: str) -> bool:
        return any(_sets_key(layer, key) for layer in self.layers)

    def is_set_before(self, key: str, other_key: str) -> bool:
        return _find_last_layer(self.layers, key) < _find_last_layer(self.layers, other_key)

    def get_stage_lengths(self) -> list[float]:
        """Return the epochs of every stage but the last, before scaling to fit `epochs`."""
        stages = _merge_layers(self.layers).get("stages")
        return [float(stage["epochs"]) for stage in stages[:-1]] if isinstance(stages, list) else []

    def build_config(self, inherited: Model | None = None) -> Config:
        """Validate the merged layers. `inherited`, the `init_from` model, is the lowest layer."""
        base_layer = flatten_keys({"model": inherited.model_dump()} if inherited else {})
        layers = [base_layer, *self.layers]
        tree = _merge_layers(layers)
        for name, value in flatten_keys(tree).items():
            if isinstance(value, str) and value == REQUIRED:
                raise UserError(f"the {self.recipe} recipe needs {name}=...")
        try:
            config = Config.model_validate(tree)
        except ValidationError as error:
            raise UserError(_format_validation_error(error)) from None
        if config.init_from and not inherited:
            return config  # Unused keys cannot be found until init_from's model is known.
        return _fit_stages(_drop_unused_keys(config, layers), layers)


def format_config_header(run_dir: str) -> str:
    """Return the first line of a run's config.yaml."""
    return f"# The settings of the run in {run_dir!a}.\n"


def _is_in_run_directory(path: Path) -> bool:
    markers = (path.with_name(".digits-lock"), *path.parent.glob("checkpoints/step-*.safetensors"))
    return any(map(Path.exists, markers)) and (
        path.name == "config.yaml" or _is_saved_config(parse_file(path))
    )


def _is_saved_config(layer: Layer) -> bool:
    return layer.keys() >= SAVED_CONFIG_KEYS


def _load_layers(path: Path, children: tuple[Path, ...] = ()) -> list[Layer]:
    """Return the layers of the files that `path` extends, followed by its own."""
    if path.resolve() in children:
        raise UserError(f"{path} extends itself")
    layer = parse_file(path)
    if children and (_is_saved_config(layer) or _is_in_run_directory(path)):
        layer.pop("run_dir", None)  # Extending a run's config starts a new run.
    if "extends" not in layer:
        return [layer]
    parent = find_recipe(str(layer.pop("extends")), path.parent)
    return [*_load_layers(parent, (*children, path.resolve())), layer]


def _merge_layers(layers: list[Layer]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for layer in copy.deepcopy(layers):
        previous = flatten_keys(tree)
        for selector, defaults in RESETS.items():
            normalize = normalize_model_name if selector == "model.name" else str
            old = normalize(str(previous.get(selector, KEYS[selector].default)))
            new = normalize(layer.get(selector, old))
            if str(new).lower() != old.lower():
                for name, value in copy.deepcopy(defaults).items():
                    assign_key(tree, name, value)
                if selector == "model.name":  # `weights` is specific to the architecture.
                    _replace_weights(tree["model"], old, new)
        for name, value in layer.items():
            assign_key(tree, name, value)
    return tree


def _replace_weights(model: dict[str, Any], old: str, new: str) -> None:
    """Select pretrained weights for `new` if `old` had any. timm models default to their own."""
    weights = model.pop("weights", old if old.startswith("timm/") else None)
    if new in RESNETS and str(weights).lower() not in OFF_VALUES:
        model["weights"] = f"timm/{new}.tv_in1k"


def _sets_key(layer: Layer, key: str) -> bool:
    return any(f"{name}.".startswith(f"{key}.") or key.startswith(f"{name}.") for name in layer)


def _find_last_layer(layers: list[Layer], key: str) -> int:
    return max((index for index, layer in enumerate(layers) if _sets_key(layer, key)), default=-1)


def _drop_unused_keys(config: Config, layers: list[Layer]) -> Config:
    """Reject an unused key, or reset it if it is inherited or a later layer set its cause."""
    unused_keys = []
    for key, cause, message in find_unused_settings(config):
        index = _find_last_layer(layers, key)
        is_inherited = index <= 0 or _is_saved_config(layers[index])
        if not is_inherited and index >= _find_last_layer(layers, cause):
            raise UserError(message)
        unused_keys.append(key)
    return reset_keys(config, unused_keys) if unused_keys else config


def _fit_stages(config: Config, layers: list[Layer]) -> Config:
    """Scale the stages proportionally if a later layer lowered `epochs` below their total."""
    last_start = sum(stage.epochs or 0 for stage in config.stages)
    index = _find_last_layer(layers, "epochs")
    if last_start < config.epochs or _is_saved_config(layers[index]):
        return config
    recipe_epochs = float(_merge_layers(layers[:index]).get("epochs", KEYS["epochs"].default))
    if index <= _find_last_layer(layers, "stages") or recipe_epochs <= last_start:
        raise UserError(
            f"epochs={config.epochs:g} never reaches the last stage, which begins at {last_start:g}"
        )
    scale = config.epochs / recipe_epochs
    stages = [s.model_copy(update={"epochs": s.epochs and s.epochs * scale}) for s in config.stages]
    return config.model_copy(update={"stages": stages})


def _format_suggestion(name: str, choices: list[str]) -> str:
    same_suffix = [each for each in choices if each.rpartition(".")[2] == name.rpartition(".")[2]]
    matches = difflib.get_close_matches(name, same_suffix or choices, 1, 0 if same_suffix else 0.6)
    return f"; did you mean {matches[0]}?" if matches else ""


def _format_validation_error(error: ValidationError) -> str:
    detail = error.errors()[0]
    # `loc` also contains union tags and branches, such as `<sgd>` and `function-before[...]`.
    parts = [str(part) for part in detail["loc"] if not re.fullmatch(r"<\w+>", str(part))]
    name = ".".join(parts)
    if detail["type"] == "extra_forbidden":
        name = next(iter(flatten_keys({name: detail["input"]})))
        return f"unknown key {name}{_format_suggestion(name, list(KEYS))}"
    name = ".".join(part for part in parts if re.fullmatch(r"\w+", part))
    if detail["type"] == "model_type":
        example = next((each for each in KEYS if each.startswith(f"{name}.")), "key")
        return f"{name} is a section: set one of its keys, such as {example}=..."
    message = detail["msg"].removeprefix("Value error, ").replace("Input should", "should")
    if not name:
        return message
    value = f"={detail['input']}" if isinstance(detail["input"], str | int | float) else ""
    return f"{name}{value}: {message}"
