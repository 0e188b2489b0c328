"""From evidence to a diagnosis: the probe alone, or the full check."""

from functools import partial
from typing import Literal

from maintd import apps
from maintd.errors import AttentionError, BusyError, DeferredError, NoSpaceError
from maintd.health import continuity, fts_full, incident, pages, past_rows, preflight, set_aside
from maintd.health.probe import Probe
from maintd.model import Diagnosis, Finding, Harm, Health
from maintd.sqlite.faults import catching_damage
from maintd.sqlite.schema import Schema
from maintd.visit import Visit

SECOND_LOOK_S = 0.3
NEXT_STEPS = {
    Health.DAMAGED: "Run `maintd repair`.",
    Health.HISTORY_MISSING: continuity.NEXT_STEP,
    Health.UNSAFE_HOLDER: "Restart that process. Until then maintd will not open the database.",
}


def diagnose(visit: Visit, *, quick: bool, agreement_check: Literal["always", "last", "done"] = "always") -> Diagnosis:
    """Changes nothing in the database. Starts from new connections, and records the verdict.

    Comparing the search indexes with their sources is most of a full check's time. The ladder leaves it for
    when nothing else is wrong, and a store that was just written back has had it done.
    """
    probe = _probe(visit)
    if probe.findings and not visit.private and probe.findings[0].harm is not Harm.HOLDER:
        # An application that is creating or migrating its schema passes through states that look like damage.
        visit.control.sleep(SECOND_LOOK_S)
        probe = _probe(visit)
        if (
            probe.findings
            and probe.layout
            and not visit.repairing
            and probe.layout.app.is_being_repaired(visit.target.path)
        ):
            raise BusyError("The application is repairing or rebuilding the database itself.", "Try again later.")
    findings, layout = probe.findings, probe.layout
    unfinished = None
    if layout and not quick:
        try:
            findings = _in_depth(visit, probe, agreement_check)
        except (DeferredError, NoSpaceError) as error:
            findings = [*(visit.page_findings or []), *probe.findings]
            probe.notes.append(f"The check is incomplete. {error}")
            unfinished = str(error)
    if layout and probe.marks and not any(finding.rows_affected for finding in findings):
        findings += continuity.judge(visit, probe.marks, layout.app.counted)
        if not findings:
            continuity.remember(visit, layout, probe.marks)
    diagnosis = Diagnosis.of(findings, quick=quick or unfinished is not None)
    diagnosis.unfinished, diagnosis.search_rows_left = unfinished, probe.search_rows_left
    diagnosis.notes, diagnosis.figures = [*set_aside.advice(visit), *probe.notes], probe.figures
    return incident.take_in(visit, diagnosis)


def _probe(visit: Visit) -> Probe:
    visit.reopen()
    probe = Probe(visit)
    probe.findings += preflight.look(visit)
    if probe.findings:
        return probe

    def read() -> Probe:
        nonlocal probe
        probe = Probe(visit)
        probe.read()
        return probe

    def may_lock() -> bool:
        return apps.detect(probe.layout.stored if probe.layout else Schema(visit.record.schema)).stock

    visit.db.without_locks(read, may_lock).write()
    return probe


def _in_depth(visit: Visit, probe: Probe, agreement_check: str) -> list[Finding]:
    assert probe.layout
    with catching_damage() as damage:
        found = pages.findings(visit, probe.layout)
    if damage:
        found = [Finding(Harm.FILE, visit.target.path.name, str(damage), rows_affected=True)]
    if any(finding.harm is not Harm.INDEX for finding in found):
        # The probe can only guess which b-tree it stumbled over.
        return [*found, *(finding for finding in probe.findings if finding.harm is Harm.SEARCH)]
    record = visit.record
    probe.notes += [
        f"{name} is kept as it is, and not judged in full: {why}." for name, why in record.unreproducible.items()
    ]
    probe.notes += [f"Rows of {table} break its constraints. They are kept as they are." for table in record.breaches]
    found = [*found, *probe.findings]
    wanted = agreement_check == "always" or (agreement_check == "last" and not found)
    if wanted and any(not index.switched_off for index in probe.layout.indexes):
        found += fts_full.check(visit, {finding.name for finding in found})
    if not found and not visit.private:
        past = partial(past_rows.read, visit)
        notes, figures = probe.layout.app.unsaved_history(visit.db, visit.target, visit.record, past)
        probe.notes[:0] = notes
        probe.figures |= figures
    return found


def verdict(diagnosis: Diagnosis) -> str:
    """One line for people, with the next step."""
    if diagnosis.healthy and diagnosis.unfinished:
        return f"No damage was seen, but the check could not be finished. {diagnosis.unfinished}"
    if diagnosis.healthy:
        return "The probe passed." if diagnosis.quick else "The full check passed."
    if diagnosis.health is Health.DAMAGED:
        rows = any(finding.rows_affected for finding in diagnosis.findings)
        if rows:
            reach = "The application's own rows are affected."
        elif diagnosis.quick:
            reach = "Only the full check can tell whether the application's own rows are affected."
        else:
            reach = "Only what can be derived again is affected."
        return f"Damaged: {diagnosis.summary()}. {reach} {NEXT_STEPS[diagnosis.health]}"
    opening = "History went missing" if diagnosis.health is Health.HISTORY_MISSING else "Unsafe holder"
    return f"{opening}: {diagnosis.summary()}. {NEXT_STEPS[diagnosis.health]}"


def refuse_on(findings: list[Finding]) -> None:
    """End the work if a look at the surroundings has found anything."""
    if findings:
        raise AttentionError(verdict(Diagnosis.of(findings, quick=True)))
