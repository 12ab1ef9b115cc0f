"""Progress and results as text."""

from msgspec.structs import asdict

from freshrank.loadgen.report.result import Accuracy, Latency, Progress, Result, Window
from session_group.tensors import quote


def progress_line(progress: Progress) -> str:
    head = progress.phase + (f" at {progress.target_qps:,g}/s" if progress.target_qps else "")
    if not progress.current or not progress.average:
        return head
    failed = f" | {progress.failed:,} failed" if progress.failed else ""
    windows = f"now {_window(progress.current)} | average {_window(progress.average)}"
    return f"{head} {progress.elapsed_s:5.1f} s{failed} | {windows}"


def summary(result: Result) -> str:
    counts, samples, unit = result.requests, result.samples, result.per_unit
    lines = [
        ("Model", quote(result.model.name) + (f", checksum {result.model.checksum}" if result.model.checksum else "")),
        ("Scenario", f"{result.scenario}, {result.settings.protocol}, {result.duration_s:.1f} s{_bound(result)}"),
        ("Samples", f"{samples.distinct:,} different requests, {samples.mean_candidates:g} candidates on average"),
    ]
    if result.search:
        trials = ", ".join(f"{trial.qps:g} {'valid' if trial.valid else 'invalid'}" for trial in result.search)
        lines.append(("Search", trials))
        lines += [("Peak", f"{result.target_qps:,g} requests/s")] * result.valid
    lines.append(("Throughput", f"{result.qps:,.1f} requests/s, {result.candidates_per_s:,.0f} candidates/s"))
    if unit:
        rates = f"{unit.qps:,.1f} requests/s, {unit.candidates_per_s:,.0f} candidates/s"
        lines.append(("Per GPU" if unit.unit == "gpu" else "Per core", f"{rates} (of {unit.count})"))
    lines += [
        ("Latency ms", _latency(result.latency_ms)),
        ("Stages ms", "  ".join(f"{stage.replace('_', ' ')} {ms:.3f}" for stage, ms in result.stages_ms.items())),
        ("Requests", f"{counts.answered:,} answered, {counts.errors:,} failed, {counts.lost:,} lost"),
    ]
    if fresh := result.freshness:
        lines.append(
            ("Updates", f"{fresh.published} published ({fresh.updates_per_second:g}/s), {fresh.served} served")
        )
        lines += [("Freshness ms", _latency(fresh.lag_ms))] if fresh.lag_ms else []
    lines += _accuracy(result.accuracy) if result.accuracy else []
    lines += [("Audit", f"{one.name} {'passed' if one.passed else 'FAILED'}: {one.detail}") for one in result.audits]
    lines += [("Note", note) for note in result.notes]
    lines += [("Logs", result.loadgen.logs), ("Verdict", "VALID" if result.valid else "INVALID")]
    lines += [("", reason) for reason in result.reasons]
    return "\n".join([*(f"{name:13}{text}" for name, text in lines), "", result.disclaimer])


def _bound(result: Result) -> str:
    percentile = "p90" if result.scenario == "single-stream" else "p99"
    timed = result.latency_bound_ms and not result.settings.accuracy
    return f", {percentile} bound {result.latency_bound_ms:g} ms" if timed else ""


def _accuracy(accuracy: Accuracy) -> list[tuple[str, str]]:
    def line(*parts: tuple[str, float | None]) -> str:
        return ", ".join(form.format(value) for form, value in parts if value is not None)

    own = line(("AUC {:.5f}", accuracy.auc), ("log loss {:.5f}", accuracy.log_loss))
    exact = line(
        ("AUC {:.5f}", accuracy.fp32_auc),
        ("log loss {:.5f}", accuracy.fp32_log_loss),
        ("{:.2%} of that AUC reached", accuracy.fp32_share),
        ("largest difference {:.2g}", accuracy.fp32_max_difference),
    )
    return [(name, text) for name, text in (("Accuracy", own), ("FP32", exact)) if text]


def _latency(latency: Latency) -> str:
    return "  ".join(f"{name} {value:.3f}" for name, value in asdict(latency).items())


def _window(window: Window) -> str:
    return f"{window.qps:,.0f}/s p50 {window.p50_ms:.2f} p99 {window.p99_ms:.2f} ms"
