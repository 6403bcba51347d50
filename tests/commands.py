"""Runs a command in this process, which saves importing torch again."""

from typer.testing import CliRunner

from shardplan import ShardplanError
from shardplan.cli.app import app
from shardplan.reports.diagnostics import as_text


def command(*arguments):
    """The exit code, and all that was printed. Any exception that a user would see as a traceback is raised."""
    try:
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    except ShardplanError as error:
        return 1, "\n".join(map(as_text, error.diagnostics))
    return result.exit_code, result.output
