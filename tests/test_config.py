import re
import sys
from pathlib import Path

import pytest
import yaml
from helpers import ROOT, TRAIN_COMMAND, load_config, wait_for_exit
from hypothesis import given
from hypothesis import strategies as st

from digits.config.keys import KEYS, find_differences, flatten_keys, is_mutable_on_resume
from digits.config.loading import Settings, find_recipes
from digits.config.migration import load_stored_config
from digits.config.parsing import format_yaml
from digits.config.plugins import get_import_paths
from digits.config.schema import Config
from digits.config.sweeps import parse_trials
from digits.errors import UserError


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("optimizer.lr=1e-3", 0.001),
        ("--optimizer.lr=1e-05", 0.00001),
        ("seed=010", 10),
        ("data.limit=1e4", 10000),
        ("data.limit=None", None),
        ("--model.batch_norm=False", False),
        ("model.batch_norm=no", False),
        ("model.activation=None", "none"),
        ("model.activation=ReLU", "relu"),
        ("model.dropout=off", 0),
        ("wandb.mode=off", "disabled"),
        ("wandb.name=12:00:00", "12:00:00"),
        ("run_dir=[a] b; $(c)", "[a] b; $(c)"),
        ("model.hidden=[256, 64]", [256, 64]),
        ("model.hidden=256,64", [256, 64]),
        ("model.hidden=256", [256]),
        ("model.hidden=[]", []),
        ("data.size=32", [32, 32]),
        ("data.size=24X40", [24, 40]),
        ("data.channels=Gray", "grey"),
        ("loss.class_weights=1,2.5", [1, 2.5]),
        ("callbacks=a:B", [{"name": "a:B", "args": {}}]),
        ("model.name=ResNet18", "resnet18"),
        ("model.name=convnext_atto.d2_in1k", "timm/convnext_atto.d2_in1k"),
        ("model.name=timm:resnet18", "timm/resnet18"),
        ("batch_size=auto", "auto"),
    ],
)
def test_override_parsing(override, expected):
    name = override.removeprefix("--").partition("=")[0]
    assert flatten_keys(load_config("mlp", [override]).model_dump())[name] == expected


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["epohcs=1"], "unknown key epohcs; did you mean epochs?"),
        (["lr=1"], "did you mean optimizer.lr?"),
        (["optimiser.lr=1"], "did you mean optimizer.lr?"),
        (["epochs=1", "--epochs=2"], "epochs is given twice"),
        (["epochs=-1"], "epochs=-1: should be greater than 0"),
        (["optimizer.lr=nan"], "optimizer.lr=nan: should be a finite number"),
        (["batch_size=0"], "batch_size=0"),
        (["model.dropout=1"], "model.dropout=1"),
        (["threads=0"], "threads=0"),
        (["optimizer=adam"], "such as optimizer.name="),
        (["lenet"], "expected key=value, not lenet"),
        (["model.weights=/missing.pt"], "model.weights does nothing with model.name=sequential"),
        (
            ["model.name=resnet18", "model.dropout=0.2"],
            "model.dropout does nothing with model.name",
        ),
        (["model.hidden=[]", "model.dropout=0.2"], "model.dropout does nothing with model.hidden"),
        (["model.size=96"], "model.size does nothing"),
        (["model.args.width=3"], "model.args does nothing"),
        (["model.global_pool=max"], "model.global_pool does nothing"),
        (["optimizer.beta2=0.9"], "optimizer.beta2 does nothing with optimizer.name=sgd"),
        (["optimizer.adam_lr=0.1"], "optimizer.adam_lr does nothing"),
        (["stages=[{optimizer: {beta2: 0.9}}]"], "stages.0.optimizer.beta2 does nothing"),
        (["optimizer.name=a:B", "optimizer.momentum=0"], "go under optimizer.args"),
        (["loss.name=a:b", "label_smoothing=0.1"], "label_smoothing does nothing"),
        (["loss.args.gamma=2"], "loss.args does nothing"),
        (["schedule.args.peak=0.3"], "schedule.args does nothing"),
        (["data.args.root=x"], "data.args does nothing"),
        (["data.rehearse=mnist"], "data.rehearse does nothing"),
        (["model.dropuot=0.2"], "unknown key model.dropuot; did you mean model.dropout?"),
        (["model.name=resnet18", "model.dropout=1"], "model.dropout=1: should be less than 1"),
        (["model.task=tags"], "should be classification or multilabel or ctc or module:name"),
        (["model.task=object:Task"], "should be classification or multilabel"),
        (["model.task=ctc"], "model.name=sequential, which does not support ctc"),
        (["model.name=reader", "model.task=multilabel"], "does not support multilabel"),
        (["model.name=a:B", "model.task=ctc", "augment.flip=yes"], "with model.task=ctc"),
        (["model.task=multilabel", "loss.class_weights=1,2"], "loss.class_weights does nothing"),
        (["model.task=a:B", "loss.class_weights=1,2"], "does nothing with model.task=a:B"),
        (["stages=[{epochs: 5}, {}]"], "never reaches the last stage"),
        (["optimizer.name=lamb"], "should be sgd or adam or adamw or muon or module:name"),
        (["data.size=99999"], "data.size"),
        (["stages.3.epochs=1"], "stages"),
        (["model.hidden=[1,"], "model.hidden"),
    ],
)
def test_invalid_override_error(overrides, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load_config("mlp", overrides)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epochs: 1\nepochs: 2", "line 2: epochs is given twice"),
        ("optimizer: {lr: 1}\noptimizer.lr: 2", "optimizer.lr is given twice"),
        ("extends: mine.yaml", "extends itself"),
        ("extends: lenett", "did you mean lenet?"),
        ("- 1", "key: value"),
        ("", "key: value"),
        ("model:\n\thidden: 1", "line 2"),
        ("seed: !!python/object/apply:os.getpid []", "seed"),
    ],
)
def test_invalid_recipe_error(text, message):
    Path("mine.yaml").write_text(text)
    with pytest.raises(UserError, match=re.escape(message)):
        load_config("mine.yaml")


@pytest.mark.parametrize(
    "content",
    [
        b"extends: lenet\noptimizer:\n  lr: 1e-3\n",
        b"\xef\xbb\xbfextends: lenet\r\n\r\noptimizer:\r\n  lr: 1e-3\r\n",
        b"# Title\n---\nExtends: LeNet\nOptimizer.LR: '0.001'",
    ],
)
def test_extends_matches_override(content):
    Path("é f.yaml").write_bytes(content)
    assert load_config("é f.yaml") == load_config("lenet", ["--optimizer.lr", "0.001"])


def test_plugin_argument_type_inference():
    overrides = [
        "loss.name=a:b",
        "loss.args={Gamma: 1e-3, soft: no, shares: [.5, x], mode: {n: 2}}",
    ]
    expected = {"Gamma": 0.001, "soft": False, "shares": [0.5, "x"], "mode": {"n": 2}}
    assert load_config("mlp", overrides).loss.args == expected
    from_python = {"loss.name": "a:b", "loss.args": {"code": "007", "pair": (1, 2)}}
    assert Settings.read("mlp", from_python).build_config().loss.args == {
        "code": "007",
        "pair": [1, 2],
    }


def test_stage_optimizer_inheritance():
    overrides = [
        "optimizer.lr=0.3",
        "stages.0.optimizer.momentum=0",
        "stages.1.optimizer.name=adam",
    ]
    learning_rates = [
        (each.name, each.lr) for each in load_config("resnet18", overrides).optimizers
    ]
    assert learning_rates == [("sgd", 0.3), ("adam", 0.001)]


def test_selector_override_resets_dependent_keys():
    assert load_config("mlp", ["optimizer.name=adam"]).optimizer.lr == 0.001
    assert load_config("mlp", ["optimizer.name=adam", "optimizer.lr=0.1"]).optimizer.lr == 0.1
    assert load_config("default", ["optimizer.name=Muon"]) == load_config("default")
    config = load_config("default", ["optimizer.name=sgd", "model.name=resnet18", "loss.name=a:b"])
    assert (config.optimizer, config.model.convs) == (load_config("mlp").optimizer, [])
    assert config.label_smoothing == 0
    for recipe, weights in {"resnet18": "timm/resnet50.tv_in1k", "resnet18-large": None}.items():
        assert load_config(recipe, ["model.name=resnet50"]).model.weights == weights
    transfer = load_config("transfer", ["model.name=resnet18", "data.source=x"])
    assert transfer.model.weights == "timm/resnet18.tv_in1k"
    assert load_config("resnet18", ["model.name=timm/x"]).model.weights == "timm/x"


def test_key_of_other_variant_reads_as_default():
    config = load_config("resnet18", ["model.dropout=0", "optimizer.beta2=0.999"])
    assert (config.model.convs, config.model.hidden, config.optimizer.beta2) == ([], [128], 0.999)
    assert not hasattr(config.model, "dropuot")
    assert {"model.dropout", "optimizer.beta2"}.isdisjoint(flatten_keys(config.model_dump()))


def test_keys_of_other_variants_are_not_differences():
    trees = [
        load_config("mlp", [f"optimizer.name={name}"]).model_dump() for name in ("sgd", "muon")
    ]
    assert find_differences(*trees) == {"optimizer.name": ["sgd", "muon"]}


def test_init_from_keeps_model_keys_until_kind_is_known():
    config = load_config("finetune", ["init_from=a", "data.source=b", "model.size=96"])
    assert config.model.model_dump(exclude_defaults=True) == {"size": 96}


@pytest.mark.parametrize(
    ("model", "new_name", "expected"),
    [
        ("{task: MultiLabel}", "resnet18", "multilabel"),
        ("{task: 'a:Task'}", "timm/x", "a:Task"),
        ("{task: multilabel}", "reader", "ctc"),
        ("{name: reader}", "a:Net", "classification"),
        ("{name: 'a:Net', task: ctc}", "resnet18", "classification"),
        ("{name: 'a:Net', task: ctc}", "b:Net", "ctc"),
    ],
)
def test_task_after_model_name_override(model, new_name, expected):
    Path("mine.yaml").write_text(f"model: {model}")
    config = load_config("mine.yaml", [f"model.name={new_name}"])
    assert config.model.task == config.model.task_name == expected
    assert ("a:Task" in get_import_paths(config)) == (expected == "a:Task")


def test_column_keys_are_mutable_and_reset_with_source():
    Path("mine.yaml").write_text("data: {source: a.csv, image_column: file, label_column: tag}")
    assert load_config("mine.yaml", ["data.source=a.csv"]).data.label_column == "tag"
    data = load_config("mine.yaml", ["data.source=b.csv", "data.image_column=path"]).data
    assert (data.image_column, data.label_column) == ("path", None)
    assert is_mutable_on_resume("data.image_column") and is_mutable_on_resume("data.label_column")


@pytest.mark.parametrize("recipe", ["default", "numbers", "resnet18"])
def test_format_2_config_equals_recipe(recipe):
    """Format 2 stores the keys of every variant, and `task: classification` for a reader."""
    expected = load_config(recipe)
    tree = expected.model_dump(mode="json")
    for key, field in KEYS.items():
        section, _, name = key.partition(".")
        if section in ("model", "optimizer") and "." not in name:
            tree[section].setdefault(name, field.default)
    tree["model"]["task"] = "classification"
    assert Config.model_validate(tree) == load_stored_config(tree) == expected


def test_format_1_config_drops_unused_keys():
    tree = yaml.safe_load((ROOT / "tests/fixtures/format-1/config.yaml").read_text())
    assert tree["model"]["size"] == 64
    assert "size" not in load_stored_config(tree).model.model_dump()


def test_stages_scale_to_fit_epochs():
    assert load_config("resnet18", ["epochs=1.5"]).stages[0].epochs == 1
    assert load_config("resnet18", ["epochs=2.5"]).stages[0].epochs == 2


def test_saved_config_drops_unused_keys():
    text = (ROOT / "tests/fixtures/format-1/config.yaml").read_text()
    Path("copy.yaml").write_text(text.replace("weights: null", "weights: gone.pt"))
    assert load_config("copy.yaml").model.weights is None


def test_finetune_requires_init_from():
    with pytest.raises(UserError, match="needs init_from="):
        load_config("finetune", ["data.source=x"])


@pytest.mark.slow
@given(
    st.integers(0, 2**63 - 1),
    st.integers(1, 9999),
    st.integers(-9, 3),
    st.text(min_size=6),
    st.booleans(),
)
def test_override_round_trip(seed, mantissa, exponent, name, has_dashes):
    values = {"seed": seed, "optimizer.lr": float(f"{mantissa}e{exponent}"), "wandb.name": name}
    prefix = "--" if has_dashes else ""
    overrides = [f"{prefix}{key}={value}" for key, value in values.items()]
    assert values.items() <= flatten_keys(load_config("mlp", overrides).model_dump()).items()


def test_help_lists_keys_without_importing_torch(spawn_process):
    output = wait_for_exit(
        spawn_process(sys.executable, "-X", "importtime", ROOT / "train.py", "--help")
    )
    assert all(f"  {name} " in output for name in [*find_recipes(), *KEYS])
    assert "torch" not in re.findall(r"\| +(\w+)$", output, re.MULTILINE)


@pytest.mark.slow_except("epohcs=1")
@pytest.mark.parametrize("override", ["epohcs=1", "--config=nowhere.yaml", "data.source=nowhere"])
def test_invalid_input_prints_one_line_and_writes_no_files(spawn_process, override):
    output = wait_for_exit(spawn_process(*TRAIN_COMMAND, override), expected_status=1)
    assert output.startswith("error: ") and output.count("\n") == 1
    assert not list(Path().iterdir())


def test_section_with_only_comments_keeps_inherited_keys():
    Path("mine.yaml").write_text("extends: default\naugment:\n  # rotate: 5\n")
    assert load_config("mine.yaml").augment == load_config("default").augment
    assert load_config("default", ["augment=none"]).augment.rotate == 0


def test_quoted_arguments_stay_strings_through_config_yaml():
    arguments = '{a: "5", b: 5, c: "none", d: ["1e-3", 1e-3], e: "yes"}'
    Path("mine.yaml").write_text(f"loss: {{name: 'own:loss', args: {arguments}}}\n")
    config = load_config("mine.yaml")
    assert config.loss.args == {"a": "5", "b": 5, "c": "none", "d": ["1e-3", 1e-3], "e": "yes"}
    Path("saved.yaml").write_text(format_yaml(config.model_dump(mode="json")))
    assert load_config("saved.yaml") == config


def test_count_with_thousands_point_is_refused():
    with pytest.raises(UserError, match=r"data.limit=10.000: should be an integer"):
        load_config("mlp", ["data.limit=10.000"])


def test_no_is_a_valid_name():
    config = load_config("mlp", ["run_dir=no", "data.label_column=No"])
    assert (config.run_dir, config.data.label_column) == ("no", "No")
    assert load_config("mlp", ["run_dir=none"]).run_dir is None


def test_exponential_aliases_and_huge_ranges_are_refused():
    levels = (f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 13))
    Path("mine.yaml").write_text("\n".join(["a0: &a0 [1]", *levels]))
    with pytest.raises(UserError, match="over the limit of 200,000 values"):
        load_config("mine.yaml")
    with pytest.raises(UserError, match="over the limit of 10,000 trials"):
        parse_trials([f"seed=range({10**20})"], None, multirun=True)
