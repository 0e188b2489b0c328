"""Runs made up for the code that only reads them."""

import uuid

from maintd.errors import Exit
from maintd.model import Diagnosis, Finding, Harm, JobResult, Run, Status


def job(name, status=Status.OK, exit_code=None, summary="", **figures):
    if exit_code is None:
        exit_code = Exit.FAILED if status is Status.FAILED else Exit.OK
    return JobResult(job=name, status=status, exit_code=exit_code, summary=summary, figures=figures)


def run(*jobs, command="run", diagnosis=None):
    identity = {"run_id": uuid.uuid4().hex[:12], "database": "hermes", "path": "/state.db"}
    return Run(**identity, command=command, jobs=list(jobs), diagnosis=diagnosis)


def diagnosis(harm=None, *, quick=True, name="messages_fts"):
    return Diagnosis.of([Finding(Harm(harm), name, "is hurt")] if harm else [], quick=quick)


def probe(harm=None, **options):
    result = job("probe", Status.FAILED, Exit.ATTENTION) if harm else job("probe")
    return run(result, command="probe", diagnosis=diagnosis(harm, **options))
