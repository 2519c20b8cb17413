"""``tune compile``: build an ONNX model into one shared library."""

from __future__ import annotations

import os
from pathlib import Path

import click
from click.core import ParameterSource

from database import Store
from tuner.cli.db_options import db_option
from tuner.cli.output import HEADER, LIBRARY, cannot_write, check_output
from tuner.cli.source import Shapes, shape_option


@click.command()
@click.argument("model", type=click.Path(path_type=Path))
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path, dir_okay=False),
    help="The library to write.  [default: the model's name with .so, in this folder]",
)
@db_option
@shape_option
@click.option("--threads", type=click.IntRange(min=1), metavar="N", help="As it was tuned with.")
@click.option("--machine", metavar="KEY", help="Use the records of another machine.")
@click.option(
    "--target",
    "targets",
    multiple=True,
    default=["native"],
    show_default=True,
    metavar="NAME",
    help="A CPU to run on: x86-64-v3, x86-64-v4, aarch64 or an LLVM CPU name. Repeat it for more.",
)
@click.option("--exact", is_flag=True, help="Only schedules that keep the arithmetic.")
@click.option("--profile", is_flag=True, help="Also run the model, and print each layer's time.")
def compile(
    model: Path,
    output: Path | None,
    location: str,
    shapes: Shapes | None,
    threads: int | None,
    machine: str | None,
    targets: tuple[str, ...],
    exact: bool,
    profile: bool,
) -> None:
    """Build the ONNX file MODEL from its tuned kernels.

    The library holds the weights and its own runtime. tuner.load runs it without MODEL, the
    database or TVM, and so does a C program, by the header that is written beside it.
    """
    output = Path(os.path.expanduser(output or f"{model.stem}.so"))
    check_output(output, LIBRARY, location, inputs=[model])
    header = output.with_name(f"{output.name.removesuffix('.so')}.h")
    check_output(header, HEADER, location, inputs=[model])
    # With the default database missing, the model is built untuned, with a warning.
    if click.get_current_context().get_parameter_source("location") is not ParameterSource.DEFAULT:
        Store(location).close()
    from tuner.model.compiler import compile_model  # imports TVM, which --help must not wait for
    from tuner.model.linking import c_header

    compiled = compile_model(model, location, shapes, threads, machine, exact, targets=targets)
    compiled.export(output)
    try:
        header.write_text(c_header(output))
    except OSError as error:
        raise cannot_write(header, error) from None
    if profile:
        click.echo(f"{compiled.profile()}\n")
    size_mb = output.stat().st_size / 1e6
    click.echo(f"Wrote {output} ({size_mb:.1f} MB) and {header}.")
    click.echo(f"Run it with tuner.load({str(output)!r}).")
