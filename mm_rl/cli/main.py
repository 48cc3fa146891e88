"""The `mm-rl` command. Each subcommand imports its heavy parts when it runs, so that help is quick."""

import sys
from collections.abc import Callable

import typer

from mm_rl.cli import conversion, data, install, plan, runs, score
from mm_rl.errors import InputError, RunError
from mm_rl.reporting.terminal import printable

app = typer.Typer(
    help="Megatron-native reinforcement learning for vision-language models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_COMMANDS: dict[str, Callable[..., None]] = {
    "setup": install.setup_command, "doctor": install.doctor_command, "demo": runs.demo_command,
    "train": runs.train_command, "plan": plan.command, "import": conversion.import_command,
    "convert": conversion.convert_command, "data": data.command, "score": score.command, "eval": runs.eval_command,
    "report": runs.report_command, "serve": runs.serve_command,
}  # fmt: skip
for name, command in _COMMANDS.items():
    app.command(name)(command)


def main() -> None:
    try:
        app(prog_name="mm-rl")
    except (InputError, RunError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
