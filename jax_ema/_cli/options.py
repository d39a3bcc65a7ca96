"""The arguments that several commands share."""

from typing import Annotated, Literal

import typer

from jax_ema._files.layouts import table

DESTINATION = "A .safetensors or .pt file or, with no suffix, an Orbax folder."
Source = Annotated[
    str, typer.Argument(help="A PyTorch or JAX checkpoint: a file, a folder or a URL.")
]
Target = Annotated[str, typer.Argument(help=DESTINATION)]
Copy = Annotated[
    Literal["ema", "online"] | None,
    typer.Option(help="Which copy. By default the average, or else the usual weights."),
]
Name = Annotated[str | None, typer.Option(help="Which average, where there are several.")]
Buffers = Annotated[
    Literal["stored", "online"] | None,
    typer.Option(help="Whose batch statistics. By default the average's, if it updated them."),
]
ParamNames = Annotated[
    str | None,
    typer.Option(help="For a layout that is a list: a .txt of the parameters' names, in order."),
]
Dtype = Annotated[str | None, typer.Option(help="Cast the floats, for example to bfloat16.")]
Force = Annotated[bool, typer.Option("--force", help="Replace the destination.")]
Decay = Annotated[float | None, typer.Option(min=0, max=1, help="A constant decay.")]
Layout = Annotated[str, typer.Option(help=f"For the output: {', '.join(table.WRITABLE)}.")]
Base = Annotated[
    str | None,
    typer.Option(help="The model that the run started from. It supplies what the source lacks."),
]
AdapterConfig = Annotated[
    str | None, typer.Option(help="A LoRA's adapter_config.json, if it is not beside it.")
]
