"""The commands. Each is a module here, and a line in `app`."""

import sys

import typer

from shardplan.cli import (
    check,
    deploy,
    explain,
    export,
    init,
    inspect,
    launch,
    mappings,
    prepare,
    preview,
    recipes,
    run,
    schema,
    search,
    verify,
)
from shardplan.cli.output import report
from shardplan.schemas.diagnostic import ShardplanError

app = typer.Typer(
    help="Compile a training spec to a plan, prove it without a GPU, and run exactly that plan.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(init.init)
app.command("import")(recipes.import_recipe)
app.command()(check.compile)
app.command()(check.check)
app.command()(preview.preview)
app.command()(prepare.prepare)
app.command()(run.run)
app.command()(export.export)
app.command()(launch.launch)
app.command()(inspect.inspect)
app.command()(verify.verify)
app.command()(search.search)
app.command()(explain.explain)
app.command()(explain.diff)
app.command()(mappings.mappings)
app.command()(deploy.deploy)
app.command()(schema.schema)


def run_command() -> None:
    try:
        app(prog_name="shardplan")
    except ShardplanError as error:
        report(error.diagnostics)
        sys.exit(1)
