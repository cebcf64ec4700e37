"""`trainer-plugins estimate`: what a Hugging Face model would cost to train, from its config alone."""

import sys
from importlib.util import find_spec
from typing import Annotated

import typer

from trainer_plugins.commands.output import (
    BudgetOption,
    CostsOption,
    DepthOption,
    FormatOption,
    LayerOption,
    OutputOption,
    RowsOption,
    SortOption,
    choose_format,
    show,
)

_LARGEST = 2**31


def command(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A Hugging Face name, a folder or a config file.")],
    batch_size: Annotated[int, typer.Option(min=1, max=_LARGEST, metavar="B", help="Examples in the step.")] = 1,
    seq_len: Annotated[
        int | None,
        typer.Option(min=1, max=_LARGEST, metavar="S", help="Tokens in an example, or samples of raw audio."),
    ] = None,
    dtype: Annotated[
        str | None, typer.Option(metavar="NAME", help="float32, bfloat16 or float16 weights. Default: the config's.")
    ] = None,
    autocast: Annotated[str | None, typer.Option(metavar="NAME", help="Mixed precision: bfloat16 or float16.")] = None,
    attention: Annotated[
        str | None, typer.Option(metavar="NAME", help="eager or sdpa. Default: the model's own.")
    ] = None,
    checkpointing: Annotated[bool, typer.Option("--checkpointing", help="Turn on gradient checkpointing.")] = False,
    optimizer: Annotated[str, typer.Option(metavar="NAME", help="adamw, sgd or none.")] = "adamw",
    log_dir: Annotated[
        str | None, typer.Option(metavar="DIR", help="Also save the report here, for TensorBoard and diff.")
    ] = None,
    depth: DepthOption = None,
    sort: SortOption = None,
    layer: LayerOption = None,
    output_format: FormatOption = None,
    rows: RowsOption = None,
    output: OutputOption = None,
    costs: CostsOption = None,
    memory_budget: BudgetOption = None,
) -> None:
    """Count the ops, FLOPs and memory of a training step, with no weights and no remote code."""
    from trainer_plugins.report import units

    chosen = choose_format(output_format, rows, output)
    budget = None if memory_budget is None else units.parse_size(memory_budget)
    if find_spec("transformers") is None:
        raise ImportError("estimate needs transformers: pip install 'trainer-plugins[huggingface]'")
    from trainer_callbacks.estimate import estimate
    from trainer_plugins.costs import load_cost_modules

    load_cost_modules(costs or ())
    report = estimate(
        model,
        batch_size=batch_size,
        seq_len=seq_len,
        dtype=dtype,
        autocast=autocast,
        attention=attention,
        checkpointing=checkpointing,
        optimizer=optimizer,
    )
    if log_dir is not None:
        print(f"Wrote {report.save(log_dir)}", file=sys.stderr)
    show([report], chosen, rows=rows, output=output, depth=depth, sort=sort, layer=layer, memory_budget=budget)
