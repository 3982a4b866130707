"""python -m benchmarks.reading: digits models against PP-OCRv6, on image manifests.

Each reader has one thread. Its speed includes decoding, but not imports or loading the model.
"""

import argparse
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch

import digits
from digits.data.sources.catalog import read_source
from digits.tasks import TextRecognition
from digits.tasks.text_metrics import PUNCTUATION

Reader = Callable[[Sequence[str]], list[tuple[str, float]]]
HEADER = "| Images | Count | Reader | Exact, % | Wrong at 90% or more, % | Per CPU second |"


def load_digits_reader(path: Path) -> Reader:
    model = digits.load(path)
    return lambda files: [(reading.text, reading.confidence or 0) for reading in model.read(files)]


def load_baseline_reader() -> Reader:
    """The small model that comes in the rapidocr package, with detection off."""
    from rapidocr import RapidOCR

    engine = RapidOCR(
        params={"EngineConfig.onnxruntime.intra_op_num_threads": 1, "Global.log_level": "error"}
    )

    def read_file(file: str) -> tuple[str, float]:
        result: Any = engine(file, use_det=False, use_cls=False)
        text, score = (result.txts[0], result.scores[0]) if result.txts else ("", 0)
        # It supports every script, so discard non-numeric symbols and low-confidence results.
        return re.sub(r"[^-0-9.,]", "", text) if score >= 0.5 else "", score

    return lambda files: list(map(read_file, files))


def measure_reader(reader: Reader, files: Sequence[str], labels: Sequence[str]) -> str:
    """Punctuation that is absent from `labels` is ignored, as cheque labels have only digits."""
    ignored = set(PUNCTUATION) - set("".join(labels))
    reader(files[:20])  # Warm-up.
    start = time.process_time()
    texts, confidence = zip(*reader(files), strict=True)
    speed = len(files) / (time.process_time() - start)
    filtered = ["".join(s for s in text if s not in ignored) for text in texts]
    is_correct = np.array(filtered) == np.array(labels)
    is_confident = np.array(confidence) >= 0.9
    confident_error_rate = (is_confident & ~is_correct).mean()
    return f"{100 * is_correct.mean():.1f} | {100 * confident_error_rate:.1f} | {speed:,.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.reading", description=__doc__)
    parser.add_argument(
        "sources", nargs="+", metavar="SOURCE", help="a manifest or class directories"
    )
    parser.add_argument("--model", action="append", type=Path, default=[], help="a run directory")
    parser.add_argument("--no-peer", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    readers = {path.name: load_digits_reader(path) for path in options.model}
    if not options.no_peer:
        readers["PP-OCRv6"] = load_baseline_reader()
    print(HEADER, "|---" * 6 + "|", sep="\n")
    for source in options.sources:
        [split] = read_source(source, ("test", "train")).values()
        paths = list(map(split.get_name, range(len(split))))
        labels = split.get_labels(TextRecognition.label_rules).to_list()
        for name, reader in readers.items():
            cells = measure_reader(reader, paths, labels)
            print(f"| {Path(source).stem} | {len(split)} | {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
