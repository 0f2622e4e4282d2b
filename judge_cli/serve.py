"""`judge serve`."""

import re
from typing import Annotated

import typer

from judge_cli import arguments
from judge_cli.option_groups import JudgeFlags

Judges = Annotated[
    list[str],
    typer.Argument(
        metavar="[NAME=]JUDGE...",
        help=f"Each is {arguments.JUDGE_FORMS}. Several judges each need a name.",
    ),
]


def run_command(
    judges: Judges,
    rubrics: arguments.RubricsFile = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 selects a free port.")] = 8000,
    host: Annotated[
        str, typer.Option(help="A non-loopback host requires a key in JUDGESMITH_API_KEY.")
    ] = "127.0.0.1",
    max_body: Annotated[int, typer.Option(min=1, max=256, help="Maximum request size in MB.")] = 4,
    max_queue: Annotated[int, typer.Option(min=1, help="Maximum number of queued items.")] = 4096,
    *,
    judge_options: JudgeFlags,
) -> None:
    """Serve judges over HTTP, with an OpenAI-compatible route and a playground page."""
    from judge_core.filesystem import validate_model
    from judge_core.schema.rubric import load_rubrics
    from judge_serve.factory import load_judge
    from judge_serve.options import JudgeOptions
    from judge_serve.server import ServerLimits, serve

    specs = {"judge": judges[0]}
    if len(judges) > 1 or re.match(r"[\w.-]+=", judges[0]):
        specs = arguments.parse_assignments(judges, "judge serve with several judges")
    # Judges loaded with the same `JudgeOptions` share its spending cap.
    # Compilation would stall the requests in the queue.
    options = validate_model(JudgeOptions, judge_options | {"autotune": False}, "options")
    named_rubrics = load_rubrics(rubrics)
    loaded_judges = {name: load_judge(spec, named_rubrics, options) for name, spec in specs.items()}
    limits = ServerLimits(
        max_body_bytes=max_body * 10**6,
        max_request_items=min(ServerLimits.max_request_items, max_queue),
        max_queued_items=max_queue,
    )
    serve(loaded_judges, host, port, limits)
