"""The tasks of an audit: one for each step. Nothing is cached, since reading again is the point."""

from functools import partial

from stagein.audit.run import AuditRun
from stagein.tasks.work import Work, run_all, run_once

read_again = run_once.with_options(name="audit")


def run_as_tasks(run: AuditRun) -> None:
    """A step that fails here is left to the audit itself, which tries it again and reports."""
    works = (Work(step.title, partial(run.run_step, step), run.stop) for step in run.steps)
    run_all(((read_again, work) for work in works), run.parallel_steps, run.stop)
