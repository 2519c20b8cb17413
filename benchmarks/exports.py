"""Real models as their usual tools export them, with input shapes and sample inputs.

    python -m benchmarks.exports [NAME...]

makes the files in .cache/models. It needs torch, transformers and timm beside the extra `bench`.
"""

from __future__ import annotations

import functools
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.onnx_graphs import CACHE
from benchmarks.onnx_graphs import model_file as plain_file

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Export:
    write: Callable[[Path, Arrays], None]
    draw: Callable[[np.random.Generator], Arrays]


def _from_pytorch(
    repository: str, kind: str, part: str, outputs: list[str], path: Path, inputs: Arrays
) -> None:
    """Exports with an open batch axis, which leaves the usual shape arithmetic in the file."""
    import torch
    import transformers

    network = getattr(transformers, kind).from_pretrained(repository, attn_implementation="eager")

    class Positional(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.network = network.get_submodule(part)

        def forward(self, *tensors: Any) -> tuple[Any, ...]:
            results = self.network(**dict(zip(inputs, tensors, strict=True)))
            return tuple(results[name] for name in outputs)

    with torch.no_grad():
        torch.onnx.export(
            Positional().eval(),
            tuple(map(torch.from_numpy, inputs.values())),
            path,
            input_names=list(inputs),
            output_names=outputs,
            dynamic_axes={name: {0: "batch_size"} for name in inputs},
            opset_version=17,
            dynamo=False,
        )


def _pytorch(repository: str, kind: str, part: str, *outputs: str) -> Any:
    return functools.partial(_from_pytorch, repository, kind, part, list(outputs))


def _decoder_with_cache(repository: str, path: Path, inputs: Arrays) -> None:
    """One step, with the names and the axes that Optimum gives it."""
    import torch
    import transformers

    network = transformers.AutoModelForCausalLM.from_pretrained(
        repository, attn_implementation="eager"
    )

    class Step(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.network = network

        def forward(self, ids: Any, mask: Any, positions: Any, *past: Any) -> tuple[Any, ...]:
            cache = transformers.DynamicCache(zip(past[::2], past[1::2], strict=True))
            earlier = torch.arange(mask.shape[1]) <= positions[..., None]
            offsets = torch.where(earlier & mask[:, None].bool(), 0.0, -1e9)[:, None]
            result = self.network(ids, cache, attention_mask=offsets, position_ids=positions)
            return result.logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))

    past = [name for name in inputs if name.startswith("past")]
    present = [name.replace("past_key_values", "present") for name in past]
    batch, new, total = "batch_size", "sequence_length", "past_sequence_length + sequence_length"
    axes = {name: {0: batch, 1: new} for name in ("input_ids", "position_ids", "logits")}
    axes |= {name: {0: batch, 2: "past_sequence_length"} for name in past}
    axes |= {name: {0: batch, 2: total} for name in present} | {
        "attention_mask": {0: batch, 1: total}
    }
    with torch.no_grad():
        torch.onnx.export(
            Step().eval(),
            tuple(map(torch.from_numpy, inputs.values())),
            path,
            input_names=list(inputs),
            output_names=["logits", *present],
            dynamic_axes=axes,
            opset_version=17,
            dynamo=False,
        )


def gpt2_step(ids: np.ndarray, cache: list[np.ndarray]) -> Arrays:
    """The inputs that append `ids` to the keys and values of `cache`."""
    past, total = cache[0].shape[2], cache[0].shape[2] + ids.shape[1]
    names = (f"past_key_values.{i // 2}.{('key', 'value')[i % 2]}" for i in range(len(cache)))
    return {
        "input_ids": ids,
        "attention_mask": np.ones((1, total), np.int64),
        "position_ids": np.arange(past, total)[None],
    } | dict(zip(names, cache, strict=True))


def _optimised_minilm(path: Path, inputs: Arrays) -> None:
    from onnxruntime.transformers.optimizer import optimize_model

    plain = str(plain_file("all-MiniLM-L6-v2"))
    optimize_model(plain, "bert", num_heads=12, hidden_size=384).save_model_to_file(str(path))


def _piper_voice(path: Path, inputs: Arrays) -> None:
    from huggingface_hub import hf_hub_download

    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    shutil.copyfile(hf_hub_download("rhasspy/piper-voices", voice), path)


def _normal(rng: np.random.Generator, *shape: int) -> np.ndarray:
    return rng.standard_normal(shape, np.float32)


def _sentence(rng: np.random.Generator) -> Arrays:
    """120 tokens, padded to 128."""
    mask = (np.arange(128) < 120).astype(np.int64)[None]
    return {"input_ids": rng.integers(1000, 20000, mask.shape) * mask, "attention_mask": mask}


_HIDDEN = "last_hidden_state"
EXPORTS = {
    "dinov2-small": Export(
        _pytorch("facebook/dinov2-small", "AutoModel", "", _HIDDEN),
        lambda rng: {"pixel_values": _normal(rng, 1, 3, 224, 224)},
    ),
    "resnet-50-trained": Export(
        _pytorch("microsoft/resnet-50", "AutoModelForImageClassification", "", "logits"),
        lambda rng: {"pixel_values": _normal(rng, 1, 3, 224, 224)},
    ),
    "whisper-tiny-encoder": Export(
        _pytorch("openai/whisper-tiny", "AutoModel", "encoder", _HIDDEN),
        lambda rng: {"input_features": _normal(rng, 1, 80, 3000)},
    ),
    "distilbert": Export(
        _pytorch("distilbert/distilbert-base-uncased", "AutoModel", "", _HIDDEN), _sentence
    ),
    "all-MiniLM-L6-v2-optimised": Export(
        _optimised_minilm,
        lambda rng: _sentence(rng) | {"token_type_ids": np.zeros((1, 128), np.int64)},
    ),
    "distilgpt2": Export(
        functools.partial(_decoder_with_cache, "distilbert/distilgpt2"),
        lambda rng: gpt2_step(rng.integers(50000, size=(1, 3)), [_normal(rng, 1, 12, 5, 64)] * 12),
    ),
    "piper-ljspeech": Export(
        _piper_voice,
        lambda rng: {
            "input": rng.integers(1, 130, (1, 64)),
            "input_lengths": np.array([64]),
            "scales": np.array([0, 1, 0], np.float32),  # no noise, so runs can be compared
        },
    ),
    "detr-resnet-50": Export(
        _pytorch("facebook/detr-resnet-50", "DetrForObjectDetection", "", "logits", "pred_boxes"),
        lambda rng: {
            "pixel_values": _normal(rng, 1, 3, 480, 640),
            "pixel_mask": np.ones((1, 480, 640), np.int64),
        },
    ),
    "whisper-tiny-decoder": Export(
        _pytorch("openai/whisper-tiny", "AutoModel", "decoder", _HIDDEN),
        lambda rng: {
            "input_ids": rng.integers(0, 50000, (1, 16)),
            "encoder_hidden_states": _normal(rng, 1, 1500, 384),
        },
    ),
}


def sample_inputs(name: str) -> Arrays:
    return EXPORTS[name].draw(np.random.default_rng(1))


def input_shapes(name: str) -> dict[str, tuple[int, ...]]:
    return {key: array.shape for key, array in sample_inputs(name).items()}


def model_file(name: str) -> Path:
    path = CACHE / f"{name}.onnx"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(".part")
        EXPORTS[name].write(draft, sample_inputs(name))
        draft.replace(path)
    return path


if __name__ == "__main__":
    for name in sys.argv[1:] or EXPORTS:
        print(model_file(name), input_shapes(name))
