"""Commands that look at a configuration, at runs or at this machine, and train nothing."""

from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any

import typer

from maskwork.launcher.arguments import count_option, input_path, local_path, result_file
from maskwork.launcher.console import ConfigArgument, JsonOption, Overrides, print_result


def status(
    run: Annotated[str, typer.Argument(metavar="RUN", parser=input_path, help="A run folder, or checkpoint.remote.")],
    as_json: JsonOption = False,
) -> None:
    """Tell whether a run is running, stopped, finished, failed or dead, and how far it has come."""
    from maskwork.runs.run import Run

    found = Run(run).status().shown()
    print_result(found, _status_lines(found), as_json)


def _status_lines(found: dict[str, Any]) -> str:
    def duration(key: str, suffix: str = "") -> str | None:
        return None if found.get(key) is None else f"{timedelta(seconds=round(found[key]))}{suffix}"

    def number(key: str, form: str) -> str | None:
        return None if found.get(key) is None else form.format(found[key])

    reasons = found["fallback_reasons"]
    fallbacks = (f"{name} ({reasons[name]})" if name in reasons else name for name in found["fallbacks"])
    step, steps, saved = found["step"], found["steps"], found["last_checkpoint_step"]
    rows = {
        "state": found["state"] + (f" by {found['stopped_by']}" if found.get("stopped_by") else ""),
        "error": found.get("error"),
        "step": f"{step:,} of {steps:,} ({100 * step // steps}%)" if steps else "not begun",
        "phase": found["phase"] if found["phase"] > 1 else None,
        "tokens": number("tokens", "{:,}"),
        "loss": number("loss", "{:.3f}"),
        "speed": number("tokens_per_second", "{:,.0f} tokens/s"),
        "slow fallbacks": ", ".join(fallbacks) or None,
        "time left": duration("seconds_left") if found["state"] != "finished" else None,
        "last checkpoint": "none" if saved is None else f"step {saved:,}",
        "last step": duration("seconds_since_step", " ago"),
        "last sign of life": duration("seconds_since_heartbeat", " ago"),
        "restarts": found.get("restarts") or None,
    }
    return "\n".join(f"{name:<19}{value}" for name, value in rows.items() if value is not None)


def presets(name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="A preset to print.")] = None) -> None:
    """List the presets, or print one as YAML."""
    from maskwork.config import preset_names, preset_text

    if name:
        print(preset_text(name), end="")
        return
    width = max(map(len, preset_names()))
    for each in preset_names():
        print(f"{each:<{width}}  {preset_text(each).partition(chr(10))[0].removeprefix('# ')}")


def plan(
    config: ConfigArgument,
    devices: Annotated[int, count_option(help="Devices in the job.")],
    memory: Annotated[str, typer.Option(help="Memory of one device, such as 80GiB.")],
    overrides: Overrides = None,
    per_node: Annotated[int, count_option(help="Devices in a node. A tensor group stays within one.")] = 8,
    top: Annotated[int, count_option(help="How many layouts to list.")] = 5,
    as_json: JsonOption = False,
) -> None:
    """List the layouts that fit, best first, with seconds a step and days for the run on H100s. All are estimates."""
    from maskwork.launcher.planner import describe_plans, make_plans

    print_result(*describe_plans(make_plans(config, overrides or [], devices, memory, per_node), top), as_json)


def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", parser=local_path, help="Run folders.")],
    out: Annotated[Path, typer.Option(metavar="FILE.html", parser=result_file, help="The page to write.")],
) -> None:
    """Plot and compare runs on one self-contained page."""
    from maskwork.io.files import write_result
    from maskwork.io.outputs import claim_output
    from maskwork.monitoring.report import render_report

    claim_output(out, "report")
    write_result(out, render_report(runs))
    print(out)


def doctor(as_json: JsonOption = False) -> None:
    """Show versions, devices, and the back end that each op has passed its self-check on."""
    from maskwork.launcher.doctor import examine

    findings = examine()
    lines = [
        line
        for title, entries in findings.items()
        for line in (title.capitalize(), *(f"  {name:<22}{value}" for name, value in entries.items()))
    ]
    print_result(findings, "\n".join(lines), as_json)
