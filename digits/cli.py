"""The command line. Each command is imported only when it is called."""

import argparse
import atexit
import gc
import importlib
import io
import os
import re
import signal
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from digits import __version__
from digits.distributed.watchdog import PeerError
from digits.errors import UserError, summarize_error
from digits.terminal import discard_output, escape_control_characters

OUT_OF_MEMORY_PATTERN = re.compile("out of memory|can.t allocate memory")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see {self.prog} --help)")


def _parse_positive_int(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"should be a positive integer, not {text!r}")
    return int(text)


def _add_format_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--format", dest="value_format", metavar="REGEX", help="read only values that fully match"
    )


def _parse_probability(text: str) -> float:
    with suppress(ValueError):
        if 0 <= (value := float(text.removesuffix("%")) / (100 if "%" in text else 1)) <= 1:
            return value
    raise argparse.ArgumentTypeError(f"should be from 0 to 1, such as 0.9 or 90%, not {text!r}")


def _parse_regex(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"is not a regular expression: {error}") from None


def _parse_column_format(text: str) -> tuple[int, str]:
    column, _, pattern = text.partition("=")
    if not pattern:
        raise argparse.ArgumentTypeError(f"should be as in '3=[0-9]+', not {text!r}")
    return _parse_positive_int(column), pattern


def build_parser() -> Parser:
    description = "Train image classifiers, and read your own digits."
    parser = Parser(prog="digits", description=description, suggest_on_error=True)
    parser.add_argument("--version", action="version", version=f"digits {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def add_command(name: str, summary: str, loads_models: bool = False) -> Parser:
        subparser = commands.add_parser(
            name, help=summary, description=summary, allow_abbrev=False, add_help=name != "train"
        )
        if loads_models:
            subparser.add_argument(
                "--trust-code", action="store_true", help="import a model's own class"
            )
        return subparser

    def add_inference_options(subparser: Parser) -> None:
        subparser.add_argument(
            "--device", choices=("auto", "cpu", "cuda"), default="auto", help="auto takes any GPU"
        )
        help_text = "images per batch; by default chosen from the model's memory use"
        subparser.add_argument(
            "--batch-size", metavar="N", type=_parse_positive_int, help=help_text
        )

    model_help = "a run directory, a checkpoint file, builtin:numbers or timm/NAME"
    add_command("train", "train a model, or resume a run")

    evaluate = add_command(
        "evaluate", "score a model, or several as an ensemble", loads_models=True
    )
    evaluate.add_argument("models", metavar="MODEL", nargs="+", type=Path, help=model_help)
    evaluate.add_argument("--data", metavar="SOURCE", help="by default, the run's own test set")
    evaluate.add_argument("--json", action="store_true", help="print one JSON object")
    evaluate.add_argument(
        "--ignore", metavar="SYMBOLS", default="", help="score text without these, such as '.,- '"
    )
    evaluate.add_argument(
        "--errors", metavar="CSV", type=Path, help="list the misclassified images, worst first"
    )
    add_inference_options(evaluate)

    predict = add_command(
        "predict", "classify images, or read the numbers in them", loads_models=True
    )
    predict.add_argument("model", metavar="MODEL", type=Path, help=f"{model_help}; more may follow")
    predict.add_argument(
        "inputs",
        metavar="INPUT",
        nargs="+",
        type=Path,
        help="an image, a directory, or a manifest, shard, CSV, IDX, .npy or .npz file",
    )
    predict.add_argument("--json", action="store_true", help="print a line of JSON for each image")
    predict.add_argument(
        "--csv", dest="table", metavar="FILE", type=Path, help="write the predictions as CSV"
    )
    predict.add_argument(
        "--probabilities", action="store_true", help="as --json, with every class's probability"
    )
    predict.add_argument(
        "--embeddings", metavar="NPZ", type=Path, help="write each image's features"
    )
    add_inference_options(predict)
    predict.add_argument("--preview", metavar="PNG", type=Path, help="save the preprocessed images")
    predict.add_argument(
        "--min-confidence",
        metavar="P",
        type=_parse_probability,
        help="flag predictions with a confidence below P, such as 0.9",
    )
    _add_format_option(predict)
    predict.add_argument(
        "--pattern",
        metavar="REGEX",
        type=_parse_regex,
        help="flag predictions that do not fully match",
    )
    predict.add_argument(
        "--review", metavar="HTML", type=Path, help="write a page of the flagged images"
    )

    read = add_command("read", "read the tables or forms on pages", loads_models=True)
    read.add_argument(
        "pages", metavar="PAGES", nargs="+", type=Path, help="a PDF, an image or a directory"
    )
    read.add_argument(
        "--model",
        metavar="RUN",
        type=Path,
        default=Path("builtin:numbers"),
        help="a trained reader",
    )
    _add_format_option(read)
    read.add_argument(
        "--column-format",
        dest="column_formats",
        metavar="N=REGEX",
        type=_parse_column_format,
        action="append",
        default=[],
        help="the format of column N, from 1",
    )
    read.add_argument("--template", metavar="YAML", type=Path, help="the fields of a form")
    read.add_argument("--json", action="store_true", help="print a line of JSON for each cell")
    read.add_argument("--output", metavar="FILE", type=Path, help="write .xlsx or .csv")
    read.add_argument(
        "--min-confidence",
        metavar="P",
        type=_parse_probability,
        default=0.9,
        help="flag cells with a confidence below P (default: 0.9)",
    )
    read.add_argument("--review", metavar="HTML", type=Path, help="write a page of flagged cells")
    read.add_argument("--corrections", metavar="CSV", type=Path, help="merge what that page saved")
    add_inference_options(read)

    export = add_command(
        "export",
        "write a model as ONNX, as a plain state_dict or as a small checkpoint",
        loads_models=True,
    )
    export.add_argument("model", metavar="MODEL", type=Path, help=model_help)
    export.add_argument(
        "out", metavar="OUT", type=Path, help="a name that ends in .onnx, .pt or .safetensors"
    )

    report = add_command(
        "report", "draw a run's report again, or compare several runs", loads_models=True
    )
    report.add_argument(
        "runs", metavar="RUN", nargs="+", type=Path, help="a run, or a directory of runs"
    )
    report.add_argument("--out", metavar="DIR", type=Path, help="the output directory")

    init = add_command("init", "copy train.py, the recipes and the Slurm scripts to DIR")
    init.add_argument("directory", metavar="DIR", type=Path)

    download = add_command("download", "fetch a data set ahead of time, for nodes with no network")
    download.add_argument("names", metavar="NAME", nargs="+", help="such as fashion-mnist")
    return parser


def execute_command(argv: Sequence[str]) -> int:
    """Run a command and return its exit status."""
    if argv[:1] == ["train"]:  # It accepts arbitrary keys, so it parses its own arguments.
        name, arguments = "train", {"arguments": argv[1:]}
    else:
        arguments = vars(build_parser().parse_args(argv))
        name = str(arguments.pop("command"))
    return importlib.import_module(f"digits.commands.{name}").run_command(**arguments) or 0


def main(argv: Sequence[str] | None = None) -> None:
    """Exit on failure, but return on success so that a notebook's `%run train.py` continues."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with _defer_garbage_collection():
            status = execute_command(sys.argv[1:] if argv is None else argv)
        if status or "RANK" in os.environ:
            _exit_process(status)
    except PeerError as error:
        _exit_with_error(str(error), is_first_failure=False)
    except UserError as error:
        _exit_with_error(str(error))
    except BrokenPipeError:
        # For example under `| head`. Without the redirect, the flush at exit would fail too.
        discard_output(sys.stdout.fileno())
        _exit_process(128 + signal.SIGPIPE)
    except OSError as error:
        prefix = f"{error.filename}: " if error.filename else ""
        _exit_with_error(prefix + summarize_error(error))
    except KeyboardInterrupt:
        _exit_process(128 + signal.SIGINT)
    except Exception as error:
        if isinstance(error, MemoryError) or OUT_OF_MEMORY_PATTERN.search(str(error)):
            hint = "raise accumulate, or lower batch_size, eval_batch_size or data.size"
            _exit_with_error(f"out of memory: {hint} ({summarize_error(error)[:200]})")
        if "RANK" not in os.environ:
            raise
        traceback.print_exc()
        _exit_process(1)


@contextmanager
def _defer_garbage_collection() -> Iterator[None]:
    """Scanning the objects that importing torch creates costs a second at start-up and at exit."""
    thresholds = gc.get_threshold()
    gc.set_threshold(100_000, *thresholds[1:])
    atexit.register(_skip_final_collection)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def _skip_final_collection() -> None:
    gc.freeze()
    if "triton" in sys.modules:  # At exit, it would report its frozen objects as leaks.
        discard_output(2)


def _exit_with_error(message: str, is_first_failure: bool | None = None) -> NoReturn:
    if is_first_failure is None:  # Before the process group exists, every rank has the same error.
        is_first_failure = os.environ.get("RANK", "0") == "0" or _has_process_group()
    if not is_first_failure:
        time.sleep(3)  # Let the launcher terminate this rank before it prints a duplicate.
    print(f"error: {escape_control_characters(' '.join(message.splitlines()))}", file=sys.stderr)
    _exit_process(1)


def _has_process_group() -> bool:
    distributed = sys.modules.get("torch.distributed")
    return bool(distributed and distributed.is_initialized())


def _exit_process(status: int) -> NoReturn:
    if status == 128 + signal.SIGINT and "IPython" not in sys.modules:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Another Ctrl-C would print a traceback.
    if "RANK" in os.environ:
        # At the interpreter's shutdown, gloo's threads can abort and NCCL's can hang.
        sys.stdout.flush()
        if util := sys.modules.get("multiprocessing.util"):
            util._run_finalizers(0)  # They remove named semaphores, such as torch.compile's.
        os._exit(status)
    sys.exit(status)
