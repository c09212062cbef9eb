"""The conversion of a Llama checkpoint to a CTranslate2 model with int8 weights, and its cache on disk."""

import contextlib
import hashlib
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock
import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, PositiveFloat, PositiveInt, ValidationError

from vfnb.models.local.hub import Checkpoint, cannot_run, check_running, package
from vfnb.records.config import explain
from vfnb.records.errors import ConfigError

_UNSUPPORTED_KEYS = ("attention_bias", "mlp_bias", "rope_interleaved", "sliding_window")
_ROPE_FIELDS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}

# Raise this whenever the converter's output changes.
_CONVERSION = 3
# x86 CPUs without VNNI add pairs of 8-bit products in 16 bits, which saturates if a weight is larger. That costs far
# more accuracy than the unused bit does.
_LARGEST_WEIGHT = 64


class Architecture(BaseModel):
    """The fields of config.json that decide what the weights compute, with transformers' names and defaults."""

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    max_position_embeddings: PositiveInt = 2048
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    rope_type: str
    rope_theta: PositiveFloat
    factor: PositiveFloat = 1.0
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    original_max_position_embeddings: int = 0

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads


def read_architecture(checkpoint: Checkpoint) -> Architecture:
    config = checkpoint.read_json("config.json")
    rope = _rope_settings(config)
    kind, classes = str(rope["rope_type"]), config.get("architectures") or ["LlamaForCausalLM"]
    model_type, activation = config.get("model_type"), config.get("hidden_act", "silu")
    quantization = config.get("quantization_config") or config.get("quantization")
    missing = [field for field in _ROPE_FIELDS.get(kind, ()) if field not in rope]
    obstacles = [
        (model_type != "llama", f"its architecture is {model_type!r}, and only 'llama' is supported"),
        (classes != ["LlamaForCausalLM"], f"it is a {classes}, and only LlamaForCausalLM is supported"),
        (config.get("auto_map"), "it needs code of its own (auto_map)"),
        (quantization, "its weights are already quantised"),
        (activation not in ("silu", "swish"), f"its activation is {activation!r}, and only 'silu' is supported"),
        *((config.get(key), f"its config sets {key}, which is not supported") for key in _UNSUPPORTED_KEYS),
        (kind not in _ROPE_FIELDS, f"its rope scaling is {kind!r}, and only 'linear' and 'llama3' are supported"),
        (missing, f"its {kind} rope scaling lacks {', '.join(missing)}"),
        (rope.get("partial_rotary_factor", 1) != 1, "its config sets partial_rotary_factor, which is not supported"),
    ]
    for applies, cause in obstacles:
        if applies:
            raise cannot_run(checkpoint.name, cause)
    try:
        return Architecture.model_validate(config | rope)
    except ValidationError as error:
        raise checkpoint.damaged("config.json", explain(error)) from None


def _rope_settings(config: dict[str, Any]) -> dict[str, Any]:
    """transformers 4 writes `rope_theta` and `rope_scaling`; version 5 puts both in `rope_parameters`."""
    nested = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(nested, dict):
        nested = {"rope_type": nested}
    outer = {key: config[key] for key in ("rope_theta", "partial_rotary_factor") if config.get(key) is not None}
    return {"rope_theta": 10_000.0, "rope_type": nested.get("type", "default"), **outer, **nested}


def converted(checkpoint: Checkpoint, shape: Architecture) -> Path:
    # A copy can keep a file's modification time, but not its change time.
    stats = [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in map(os.stat, checkpoint.weight_files())]
    source = checkpoint.name if checkpoint.is_from_hub else str(checkpoint.folder)
    entry = cache_entry("ctranslate2", source, f"{_CONVERSION} {stats} {shape!r}")
    build_once(entry, lambda folder: _convert(Weights(checkpoint), shape).save(str(folder)))
    return entry


class Weights:
    """A checkpoint's tensors, each handed out once, so that a missing, misshapen or unused one is noticed."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        package("ml_dtypes")  # Importing it teaches numpy bfloat16.
        self.name = checkpoint.name
        self.unused: dict[str, Any] = {}
        for path in checkpoint.weight_files():
            try:
                file = package("safetensors").safe_open(path, "numpy")
            except (OSError, package("safetensors").SafetensorError) as error:
                why = "it may be cut short, or be the pointer in a clone made without Git LFS"
                raise checkpoint.damaged(path.name, f"{error}; {why}") from error
            self.unused |= dict.fromkeys(file.keys(), file)

    def take(self, module: str, *shape: int) -> NDArray[np.float32]:
        check_running()
        fix = "Check that config.json and the weights were saved together."
        name = f"{module}.weight"
        if name not in self.unused:
            raise cannot_run(self.name, f"its weights lack {name}", fix)
        file = self.unused.pop(name)
        dtype = file.get_slice(name).get_dtype()
        if dtype not in ("BF16", "F16", "F32"):
            raise cannot_run(self.name, f"{name} is {dtype}, and only BF16, F16 and F32 are supported")
        values: NDArray[np.float32] = file.get_tensor(name).astype(np.float32)
        if values.shape != shape:
            raise cannot_run(self.name, f"{name} has shape {values.shape}, not {shape}", fix)
        if not np.isfinite(values).all():
            raise cannot_run(self.name, f"{name} holds NaN or infinity", "Use an earlier checkpoint.")
        return values


def _convert(weights: Weights, shape: Architecture) -> Any:
    """The model as CTranslate2's spec. Its tokens are named by their ids, so it does not depend on the tokenizer."""
    spec = _empty_spec(shape)
    decoder = spec.decoder
    decoder.scale_embeddings = False
    decoder.layer_norm.gamma = weights.take("model.norm", shape.hidden_size)
    _quantise(decoder.embeddings, weights.take("model.embed_tokens", shape.vocab_size, shape.hidden_size))
    if shape.tie_word_embeddings and "lm_head.weight" not in weights.unused:
        decoder.projection.weight = decoder.embeddings.weight
        decoder.projection.weight_scale = decoder.embeddings.weight_scale
    else:
        _quantise(decoder.projection, weights.take("lm_head", shape.vocab_size, shape.hidden_size))
    for index, layer in enumerate(decoder.layer):
        _fill_layer(layer.self_attention, layer.ffn, weights, shape, f"model.layers.{index}")
    # Old checkpoints saved the rotary frequencies, which follow from the config.
    if unused := sorted(name for name in weights.unused if not name.endswith("rotary_emb.inv_freq")):
        raise cannot_run(weights.name, f"it has weights that a plain Llama does not use, such as {unused[0]}")
    spec.validate()
    return spec


def _empty_spec(shape: Architecture) -> Any:
    specs = package("ctranslate2.specs")
    scalings = specs.attention_spec.RotaryScalingType
    spec = specs.TransformerDecoderModelSpec.from_config(
        shape.num_hidden_layers,
        shape.num_attention_heads,
        num_heads_kv=shape.kv_heads,
        head_dim=shape.head_size,
        activation=specs.Activation.SWISH,
        ffn_glu=True,
        rms_norm=True,
        rotary_dim=shape.head_size,
        rotary_interleave=False,
        rotary_base=shape.rope_theta,
        rotary_scaling_type={"linear": scalings.Linear, "llama3": scalings.Llama3}.get(shape.rope_type),
        rotary_scaling_factor=shape.factor,
    )
    spec.register_vocabulary([str(token) for token in range(shape.vocab_size)])
    # These must be in the vocabulary, but every call names its own start and end tokens.
    spec.config.bos_token = spec.config.eos_token = spec.config.unk_token = "0"
    spec.config.layer_norm_epsilon = shape.rms_norm_eps
    return spec


def _fill_layer(attention: Any, ffn: Any, weights: Weights, shape: Architecture, layer: str) -> None:
    queries, keys = shape.num_attention_heads * shape.head_size, shape.kv_heads * shape.head_size
    projections = [
        weights.take(f"{layer}.self_attn.{name}_proj", rows, shape.hidden_size)
        for name, rows in (("q", queries), ("k", keys), ("v", keys))
    ]
    attention.layer_norm.gamma = weights.take(f"{layer}.input_layernorm", shape.hidden_size)
    _quantise(attention.linear[0], np.concatenate(projections))
    _quantise(attention.linear[1], weights.take(f"{layer}.self_attn.o_proj", shape.hidden_size, queries))
    if shape.rope_type == "llama3":
        attention.rotary_low_freq_factor = shape.low_freq_factor
        attention.rotary_high_freq_factor = shape.high_freq_factor
        # Older releases of CTranslate2 read these two, but leave them out of the spec and so scale wrongly.
        vars(attention)["rotary_scaling_factor"] = np.float32(shape.factor)
        vars(attention)["original_max_position_embeddings"] = np.int32(shape.original_max_position_embeddings)
    wide, narrow = shape.intermediate_size, shape.hidden_size
    ffn.layer_norm.gamma = weights.take(f"{layer}.post_attention_layernorm", narrow)
    _quantise(ffn.linear_0, weights.take(f"{layer}.mlp.gate_proj", wide, narrow))
    _quantise(ffn.linear_0_noact, weights.take(f"{layer}.mlp.up_proj", wide, narrow))
    _quantise(ffn.linear_1, weights.take(f"{layer}.mlp.down_proj", narrow, wide))


def _quantise(layer: Any, matrix: NDArray[np.float32]) -> None:
    """One scale per row. Done a matrix at a time, so that the whole model is never in memory as float32."""
    peaks = np.abs(matrix).max(axis=1)
    scales = (_LARGEST_WEIGHT / np.where(peaks > 1e-30, peaks, 1)).astype(np.float32)
    matrix *= scales[:, None]
    layer.weight = np.rint(matrix, out=matrix).astype(np.int8)
    layer.weight_scale = scales


def cache_entry(kind: str, source: str, version: str) -> Path:
    """The folder for one version of one model in one format, under `VFNB_CACHE` or else the user's cache folder."""
    root = os.environ.get("VFNB_CACHE") or package("platformdirs").user_cache_dir("vfnb", appauthor=False)
    label = re.sub(r"[^\w.-]", "_", Path(source).name)[:60]
    return Path(root).expanduser().absolute() / kind / f"{label}-{_digest(source)}" / _digest(version)


def build_once(entry: Path, build: Callable[[Path], None]) -> None:
    """Have `build` fill `entry` unless it exists. The model's other versions, and unfinished ones, are removed."""
    if entry.is_dir():
        return
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(entry.parent / "lock"):
            if not entry.is_dir():
                for old in [path for path in entry.parent.iterdir() if path.is_dir()]:
                    # Renamed first, so that a removal cut short leaves nothing under a finished name.
                    with contextlib.suppress(OSError):
                        shutil.rmtree(old.rename(old.with_suffix(".old")))
                draft = entry.with_suffix(".partial")
                draft.mkdir()
                try:
                    build(draft)
                    for path in draft.iterdir():
                        with path.open("r+b") as file:
                            os.fsync(file.fileno())
                    draft.rename(entry)
                finally:
                    shutil.rmtree(draft, ignore_errors=True)
    except OSError as error:
        raise ConfigError(
            f"The converted model could not be written to {entry.parent} ({error}). "
            "Set VFNB_CACHE to a writable folder with room."
        ) from error


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]
