"""Real inputs for the benchmark of --tolerance: crops of photographs, and passages of English.

    python -m benchmarks.real_inputs

makes them in .cache/inputs. It needs scikit-image, for its sample photographs, and tokenizers.
"""

from __future__ import annotations

import importlib.util
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from benchmarks.onnx_graphs import IMAGE_SHAPE, SEQUENCE_SHAPE

CACHE = Path(".cache/inputs")
COUNT = 192

_PHOTOGRAPHS = (
    *("astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg", "motorcycle_left.png"),
    *("ihc.png", "camera.png", "coins.png", "brick.png", "grass.png", "clock_motion.png"),
)
_IMAGENET_MEAN, _IMAGENET_DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def _crops(rng: np.random.Generator) -> Iterator[np.ndarray]:
    from PIL import Image

    folder = Path(importlib.util.find_spec("skimage").origin).with_name("data")
    photographs = [Image.open(folder / name).convert("RGB") for name in _PHOTOGRAPHS]
    for index in rng.integers(len(photographs), size=COUNT):
        photograph = photographs[index]
        side = int(min(photograph.size) * rng.uniform(0.4, 1))
        left, top = (int(rng.integers(extent - side + 1)) for extent in photograph.size)
        crop = photograph.resize(IMAGE_SHAPE[2:], box=(left, top, left + side, top + side))
        pixels = (np.asarray(crop) / 255 - _IMAGENET_MEAN) / _IMAGENET_DEVIATION
        yield pixels.transpose(2, 0, 1)[None].astype(np.float32)


def _passages(rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Of Python's reference manual. No two overlap, and each fills the sequence."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    paragraphs = dict.fromkeys(x for text in topics.values() for x in text.split("\n\n"))
    prose = " ".join(x for x in paragraphs if re.match(r"[A-Z][a-z]* [a-z].{100}", x, re.DOTALL))
    first, *tokens, last = tokenizer.encode(prose).ids
    length = SEQUENCE_SHAPE[1] - 2
    for start in rng.permutation(len(tokens) // length)[:COUNT] * length:
        yield np.array([[first, *tokens[start : start + length], last]])


def _cached(name: str, make: Callable[[np.random.Generator], Iterator[np.ndarray]]) -> np.ndarray:
    if not (path := CACHE / f"{name}.npy").exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        np.save(path, np.stack(list(make(np.random.default_rng(0)))))
    return np.load(path)


def images(input_name: str) -> list[dict[str, np.ndarray]]:
    return [{input_name: crop} for crop in _cached("crops", _crops)]


def sentences() -> list[dict[str, np.ndarray]]:
    return [
        {"input_ids": x, "attention_mask": np.ones_like(x), "token_type_ids": np.zeros_like(x)}
        for x in _cached("passages", _passages)
    ]


if __name__ == "__main__":
    print(f"{len(images('image'))} images and {len(sentences())} passages are in {CACHE}.")
