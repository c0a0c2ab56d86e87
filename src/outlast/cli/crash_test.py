"""`outlast crash-test`."""

from typing import Annotated, Any

import typer

from outlast.cli.options import AgentOption, StoreOption, load_agent, load_object
from outlast.cli.terminal import out, prints_aside
from outlast.errors import UsageError

app = typer.Typer()


def _function(help: str) -> Any:
    return typer.Option(metavar="MODULE:NAME", help=help)


@app.command("crash-test")
def crash_test(
    prompt: Annotated[str, typer.Argument(help="The prompt of the turn to test.")],
    agent: AgentOption,
    setup: Annotated[str | None, _function("Resets the outside world before each run, and returns the deps.")] = None,
    check: Annotated[str | None, _function("Your assertions, as a function of the trial.")] = None,
    answer: Annotated[str | None, _function("Stands in for a person, as a function of (pending, truth).")] = None,
    supply: Annotated[str | None, _function("A dict of the values of signals, callbacks and questions.")] = None,
    replay: Annotated[
        str | None, typer.Option(metavar="SESSION", help="Use the replies of this session, or of this .jsonl journal.")
    ] = None,
    store: StoreOption = None,
    only: Annotated[str | None, typer.Option(metavar="BOUNDARY", help="Crash at this boundary alone.")] = None,
    judge_verify: Annotated[bool, typer.Option(help="Require each verify to agree with what ran.")] = True,
) -> None:
    """Crash an agent at every boundary of a turn, resume it, and check the outcome.

    The tools really run, dozens of times: point them at a test system. So does the model, unless you give --replay.
    """
    from rich.console import Console
    from rich.progress import Progress

    from outlast import testing

    subject = load_agent(agent)
    console = Console(stderr=True, markup=False, emoji=False, highlight=False)  # What tools print passes through it.
    bar = Progress(console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal)
    with bar, prints_aside():
        trials = testing.crash_test(
            testing.replay(subject, replay, store=store) if replay else subject,
            prompt,
            setup=_load(setup),
            check=_load(check),
            answer=_load(answer),
            supply=load_object(supply) if supply else None,
            judge_verify=judge_verify,
            only=only,
            progress=lambda boundaries: bar.track(boundaries, description="Crashing"),
        )
    out.line(f"Survived the crash {only}." if only else f"Survived all {len(trials)} crashes.")
    if not check:
        out.line("With no --check, nothing looked at the tools' effects: a tool wrongly marked retry would pass.")


def _load(spec: str | None) -> Any:
    if spec is None:
        return None
    if not callable(function := load_object(spec)):
        raise UsageError(f"{spec} is a {type(function).__name__}, not a function.")
    return function
