"""Where a model's time goes."""

from __future__ import annotations

from dataclasses import dataclass, field

from tuner.runtime.table import format_table


@dataclass(frozen=True)
class LayerTime:
    name: str  # of the layer's main node in the source model
    task: str  # as tuning calls its kernel
    flops: int
    latency_s: float
    format: str | None = None  # its number format, where a tolerance chose one


@dataclass(frozen=True)
class Profile:
    """The layers in order of execution. Prints as a table."""

    layers: tuple[LayerTime, ...]
    sizes: dict[str, int] = field(default_factory=dict, hash=False)  # of each axis with a range

    @property
    def latency_s(self) -> float:
        return sum(layer.latency_s for layer in self.layers)

    def __str__(self) -> str:
        total = LayerTime("total", "", sum(layer.flops for layer in self.layers), self.latency_s)
        formats = int(any(layer.format for layer in self.layers))  # columns
        figures, rows = ("ms", "share", "GFLOPS"), []
        for layer in (*self.layers, total):
            share = f"{layer.latency_s / total.latency_s:.1%}" if total.latency_s else "-"
            speed = f"{layer.flops / layer.latency_s / 1e9:.0f}" if layer.flops else "-"
            words = layer.name, layer.task, *[layer.format or ""] * formats
            rows.append((*words, f"{layer.latency_s * 1e3:.3f}", share, speed))
        table = format_table(("layer", "task", *["format"] * formats, *figures), rows, figures)
        sizes = ", ".join(f"{name} = {size}" for name, size in self.sizes.items())
        return f"At {sizes}:\n{table}" if sizes else table
