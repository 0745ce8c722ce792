"""The command line. It parses, calls a job and prints."""

import click

from calispan.pipeline.cli import (
    data_commands,
    diagnosis_commands,
    model_commands,
    range_commands,
    run_commands,
)
from calispan.pipeline.cli.console import run_program
from calispan.pipeline.cli.job_file import add_config_option


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="calispan")
def cli() -> None:
    """Calibrate neural networks for int8: record each tensor's range over sample data."""


for module in (run_commands, range_commands, model_commands, diagnosis_commands, data_commands):
    for command in module.COMMANDS:
        cli.add_command(command)
for command in cli.commands.values():
    add_config_option(command, cli.commands)


def main() -> None:
    run_program(cli, "calispan")
