from typing import Annotated

import typer

import semidet
from semidet.cli.formatting import format_run


def demo(
    out: Annotated[
        str | None, typer.Option(metavar="DIR", description="A new or empty directory. Default: runs/demo-N.")
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N", description="For the images and for training.")] = 0,
    minutes: Annotated[
        float, typer.Option(metavar="N", description="Wall time for both models together.")
    ] = 3.0,
) -> None:
    """Train on synthetic images, with and without unlabeled ones. Needs no network or data.

    Example: semidet demo --out runs/demo
    """
    run = semidet.demo(out, seed, minutes)
    output_paths = f"Detections: {run.summary['picture']}\nReport: {run.path / 'report.html'}"
    print(format_run(run.summary, output_paths))
