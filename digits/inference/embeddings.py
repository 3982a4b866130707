"""Each image's features: the input of the model's last layer."""

import shutil
import tempfile
import zipfile
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from torch import Tensor

from digits.errors import UserError
from digits.files import escape_undecodable
from digits.images.spec import InputSpec
from digits.models import Classifier
from digits.outputs import check_output, write_output
from digits.transforms.preprocessing import PreprocessResult

MEMBER_NAME = "embeddings.npy"


class EmbeddingRecorder:
    """Collects the features from a predictor's own forward passes. An ensemble's are joined."""

    def __init__(self, models: Sequence[Classifier], spec: InputSpec, stack: ExitStack) -> None:
        if spec.is_variable_width:
            raise UserError("a reader has features for each column, and no embedding of an image")
        self._queues = [self._record_features(model, stack) for model in models]

    def _record_features(self, model: Classifier, stack: ExitStack) -> deque[np.ndarray]:
        queue, views = deque[np.ndarray](), list[Tensor]()

        def average_views(_module: Any, _inputs: Any, outputs: Tensor) -> None:
            if not views or any(len(view) != len(outputs) for view in views):
                raise UserError("this model's last layer does not take one input for each image")
            queue.extend((sum(views[1:], views[0]) / len(views)).cpu().numpy())
            views.clear()

        layers = dict(model.network.named_modules())
        names = (name for name, each in model.network.named_parameters() if each.ndim > 1)
        head = next((n.rpartition(".")[0] for n in names if n in model.head_names), "")
        if not head or type(layers[head]).__module__.startswith("torch.jit"):
            raise UserError("this model has no last layer whose input can be recorded")
        stack.enter_context(
            layers[head].register_forward_pre_hook(
                lambda _, inputs: views.append(inputs[0].float().flatten(1))
            )
        )
        stack.enter_context(model.register_forward_hook(average_views))
        return queue

    def take_next(self, result: PreprocessResult) -> np.ndarray | None:
        """The features of the next input, averaged over its digits. None if it is unreadable."""
        if isinstance(result, str):
            return None
        return np.concatenate([np.mean([q.popleft() for _ in result], 0) for q in self._queues])


def check_embeddings_path(path: Path, inputs: list[Path]) -> None:
    check_output(path, "embeddings", [".npz"], lambda head: MEMBER_NAME.encode() in head, inputs)


class EmbeddingWriter:
    """The rows wait in `file`, so that memory does not grow with their number."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.names, self.width = file, list[str](), 0

    def append(self, name: str, features: np.ndarray | None) -> None:
        if features is not None:
            self.names.append(escape_undecodable(name))
            self.width = len(features)
            self.file.write(features.astype("<f4").tobytes())


@contextmanager
def write_embeddings(path: Path) -> Iterator[EmbeddingWriter]:
    """Write `embeddings` and `inputs`, which names its rows."""
    with tempfile.TemporaryFile(dir=path.parent) as file:
        yield (writer := EmbeddingWriter(file))
        header = {
            "descr": "<f4",
            "fortran_order": False,
            "shape": (len(writer.names), writer.width),
        }
        with write_output(path) as partial, zipfile.ZipFile(partial, "w") as archive:
            with archive.open(MEMBER_NAME, "w", force_zip64=True) as member:
                np.lib.format.write_array_header_1_0(member, header)
                file.seek(0)
                shutil.copyfileobj(file, member)
            with archive.open("inputs.npy", "w", force_zip64=True) as member:
                np.save(member, np.array(writer.names, str))
