"""Reading pretrained weights, from a file or from Hugging Face."""

import pickle
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from digits.errors import UserError, summarize_error
from digits.files import path_exists

# What loading a file that is not the weights of this network can raise.
WEIGHTS_ERRORS = (
    SafetensorError,
    pickle.UnpicklingError,
    RuntimeError,
    TypeError,
    EOFError,
    KeyError,
    AttributeError,
)
# Where training scripts nest a state dict, in timm's order of preference.
STATE_KEYS = ("state_dict_ema", "model_ema", "state_dict", "model", "model_state_dict")


def read_weights(path: Path, names: Collection[str]) -> dict[str, Any]:
    """Return the file's tensors, without the wrapper's prefix under which most `names` occur."""
    is_safetensors = path.suffix.lower() == ".safetensors"
    state: Any = load_file(path) if is_safetensors else torch.load(path, "cpu", weights_only=True)
    state = next((state[key] for key in STATE_KEYS if isinstance(state.get(key), dict)), state)
    counts = Counter(
        key[:start]
        for key in state
        for start in (0, *(index + 1 for index, character in enumerate(key) if character == "."))
        if key[start:] in names
    )
    # With few matches, the keys may be in another library's format, which timm converts.
    prefix = next((p for p, count in counts.most_common(1) if 2 * count > len(names)), "")
    return {key.removeprefix(prefix): v for key, v in state.items() if key.startswith(prefix)}


def find_weights_file(name: str, file_in_repository: str = "model.safetensors") -> Path:
    if path_exists(path := Path(name).expanduser()) and path.is_file():
        return path
    is_repository = name.count("/") == 1 and name[0] not in "/."
    if not is_repository or path.suffix in (".safetensors", ".pt", ".pth", ".bin"):
        raise UserError(f"model.weights: no file called {name}")

    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(name, file_in_repository)  # Offline nodes need not ask.
        if isinstance(cached, str):
            return Path(cached)
        return Path(hf_hub_download(name, file_in_repository))
    except Exception as error:  # The hub's errors share no base class across its versions.
        raise UserError(
            f"cannot get {name} from Hugging Face ({summarize_error(error)}): "
            f"run `hf download {name}` where there is a network, "
            "or set model.weights to a file, or to none"
        ) from None
