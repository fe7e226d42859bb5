"""`vllm-loop doctor`: which of the plugin's kernels are right on this GPU, and how fast."""

import contextlib
import json
import logging
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from vllm_loop_plugin.cli.versions import print_table, versions

if TYPE_CHECKING:
    from vllm_loop_plugin.tools.doctor import Finding

_NOT_RUN = "not run: the GPU had no free memory, or an earlier kernel crashed"


def doctor(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for a bug report.")] = False,
) -> None:
    """Check the plugin's kernels on this GPU, and time them against vLLM's. It needs no model.

    The exit status is 1 if a kernel is wrong, fails or could not be run.
    """
    report: dict[str, Any] = {"versions": versions(), "card": None, "kernels": []}
    with contextlib.redirect_stdout(sys.stderr), contextlib.ExitStack() as stack:
        logging.disable()  # The libraries' logs describe an engine that never starts.
        stack.callback(logging.disable, logging.NOTSET)
        from vllm_loop_plugin.tools import doctor as tool

        report |= {"card": tool.describe_card(), "not_checked": tool.why_no_checks()}
        if not report["not_checked"]:
            findings = tool.examine(lambda check: typer.echo(f"Checking {check.name}", err=True))
            report["kernels"] = list(map(_as_json, findings))
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        _print(report)
    are_right = all(kernel["is_right"] for kernel in report["kernels"])
    raise typer.Exit(int(bool(report["card"] and report["not_checked"]) or not are_right))


def _as_json(finding: "Finding") -> dict[str, Any]:
    check, verdict = finding
    return {
        "name": check.name,
        "is_right": verdict and not verdict.fault,
        "fault": verdict.fault if verdict else _NOT_RUN,
        "rival": check.rival,
        "measurements": [
            each._asdict() | {"speedup": each.speedup}
            for each in (verdict.measurements if verdict else ())
        ],
    }


def _print(report: dict[str, Any]) -> None:
    print_table(report["versions"])
    if report["not_checked"]:
        print(f"\nNo kernel was checked: {report['not_checked']}.")
        return
    card = report["card"]
    choice = "was tuned on" if card["is_tuned"] else "checks and times its kernels at a start on"
    print(f"\nThe plugin {choice} GPUs like this {card['name']}, which has {card['sms']} SMs.")
    print("Above 1x, the plugin's kernel is the faster one.")
    for kernel in report["kernels"]:
        if not kernel["is_right"]:
            print(f"\n{kernel['name']}: {kernel['fault']}")
            continue
        print(f"\n{kernel['name']}: right. Against {kernel['rival']}:")
        for each in kernel["measurements"]:
            times = f"{each['microseconds']:9.1f} us {each['rival_microseconds']:9.1f} us"
            print(f"{each['tokens']:7} tokens {times} {each['speedup']:7.2f}x")
