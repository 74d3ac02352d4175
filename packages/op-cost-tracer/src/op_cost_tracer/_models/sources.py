"""Find the configuration that a model's name stands for."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from op_cost_tracer._options.presets import PRESETS
from op_cost_tracer._util.checks import suggest
from op_cost_tracer._util.files import PathLike, read_json

ModelLike = PathLike | Mapping[str, Any]

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_QUANTIZATION_FILE = "hf_quant_config.json"
_SCHEME_IN_NAME = re.compile(
    r"(?<![a-z0-9])((nv|mx)?fp[48]|awq|gptq|int[48]|[48]bit|w[48]a(4|8|16))(?![a-z0-9])", re.I
)


def find_config(model: ModelLike) -> tuple[str, Mapping[str, Any]]:
    """The name to show, and the configuration: of a preset, a file, a folder or a hub id."""
    if isinstance(model, Mapping):
        return "config", model
    name = os.fspath(model)
    if name.lower() in PRESETS:
        return name.lower(), PRESETS[name.lower()]
    path = Path(name).expanduser()
    if name and path.is_dir():
        path /= "config.json"
        if not path.exists():
            raise FileNotFoundError(f"The folder {name} holds no config.json.")
    elif not name or not path.exists():
        if name.endswith(".json") or (os.sep in name and not _HUB_ID.fullmatch(name)):
            raise FileNotFoundError(f"There is no file or folder {name}.")
        if not _HUB_ID.fullmatch(name):
            raise ValueError(f"There is no preset or file {name!r}. {suggest(name, PRESETS)}")
        path = _download(name)
    config = read_json(path, limit=10**7)
    # NVIDIA's checkpoints describe their quantisation in a file of its own.
    beside = path.with_name(_QUANTIZATION_FILE)
    if path.name == "config.json" and beside.is_file() and "quantization_config" not in config:
        config["quantization_config"] = read_json(beside, limit=10**7)
    return name, config


def scheme_in_name(name: str) -> str | None:
    """The quantisation that a checkpoint's own name announces, such as "NVFP4"."""
    path = Path(name)
    found = _SCHEME_IN_NAME.search(path.parent.name if path.name == "config.json" else path.name)
    return found[0] if found else None


def _download(name: str) -> Path:
    try:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import GatedRepoError
    except ImportError:
        raise ImportError(
            f"There is no folder {name}, and reading a hub id needs huggingface_hub. Install "
            "op-cost-tracer with its `hub` extra, or download config.json and give its path."
        ) from None
    try:
        path = Path(hf_hub_download(name, "config.json"))
    except GatedRepoError as error:
        raise PermissionError(
            f"{name} is a gated model. Accept its licence at https://huggingface.co/{name}, and log "
            "in with `hf auth login`. Or use a preset: `op-cost models` lists them."
        ) from error
    except Exception as error:  # the client has many kinds, and those of its HTTP library
        cause = str(error).strip().partition("\n")[0]
        raise FileNotFoundError(
            f"There is no folder {name}, and the Hugging Face hub gave no config.json for it "
            f"({cause}). Check the id, or give the path of the file."
        ) from error
    if scheme_in_name(name):
        # It lands beside config.json. Most publishers have no such file, and need none.
        with contextlib.suppress(Exception):
            hf_hub_download(name, _QUANTIZATION_FILE)
    return path
