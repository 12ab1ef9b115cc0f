"""`freshrank doctor`."""

from typing import Annotated

import msgspec
import typer


def doctor(
    gpu: Annotated[int | None, typer.Option(min=0, help="The GPU to try. Default: the first.")] = None,
    timeout_s: Annotated[int, typer.Option("--timeout", min=1, max=3600, help="Seconds for all the checks.")] = 55,
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON, for a bug report.")] = False,
) -> None:
    """Check this machine's processor, GPUs and libraries, and try a tiny ranker on them. A problem gives status 1."""
    from freshrank.doctor.report import examine

    findings = examine(gpu, timeout_s)
    problems = sum(finding.status == "problem" for finding in findings)
    if as_json:
        print(msgspec.json.format(msgspec.json.encode({"problems": problems, "findings": findings})).decode())
    else:
        width = max(len(finding.name) for finding in findings)
        for finding in findings:
            print(f"{finding.status:8} {finding.name:{width}}  {finding.detail}")
            if finding.fix:
                print(f"{'':8} {'':{width}}  fix: {finding.fix}")
        print(f"\nProblems: {problems or 'none'}")
    raise typer.Exit(1 if problems else 0)
