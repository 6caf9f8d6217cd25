"""Runs stagein's commands: in this process, or in a fork of it that is killed."""

import argparse
from pathlib import Path
from types import SimpleNamespace

import hypothesis

import stagein
from stagein.cli import pack as pack_command
from tests.crash import victim

OK, KILLED = "ok", "killed"


def run(command, *args, kill=None, **options):
    """The answer has `outcome`: OK, KILLED or an error's name. Only a StageinError is an answer.

    With `kill`, the command dies before that change to the disk, if it makes so many.
    """

    def answer():
        try:
            return {"outcome": OK, "message": ""} | command(*args, **options)
        except stagein.StageinError as error:
            return {"outcome": type(error).__name__, "message": str(error)}

    if kill:
        ended = victim.run(answer, before_change=kill)
        found = ended["result"] if ended else {"outcome": KILLED, "message": ""}
    else:
        found = answer()
    note(f"#   {command.__name__} {' '.join(Path(arg).name for arg in args)} {options}: {found}")
    return SimpleNamespace(**found)


def note(text):
    """Shown among the steps of a failure. Those can also be run by hand, without Hypothesis."""
    if hypothesis.currently_in_test_context():
        hypothesis.note(text)


def sync(source, dest, **options):
    done = stagein.sync(source, dest, no_prefect=True, retry_for=0, **options)
    return {"version": done.version, "displaced": list(done.displaced)}


def plan(source, **options):
    seen = stagein.plan(source, **options)
    return {"version": seen.version, "items": [change.path for change in seen.changes]}


def audit(dest, **options):
    done = stagein.audit(dest, no_prefect=True, **options)
    return {
        "problems": [found.path for found in done.problems],
        "repaired": [found.path for found in done.repaired],
        "displaced": list(getattr(done, "displaced", ())),
    }


def rollback(dest, **options):
    done = stagein.rollback(dest, **options)
    return {"version": done.version, "displaced": list(done.displaced)}


def remove(dest, **options):
    stagein.remove(dest, **options)
    return {}


def pack(folder, out, **options):
    parser = argparse.ArgumentParser()
    pack_command.add_arguments(parser)
    flags = [
        f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
        for name, value in options.items()
    ]
    return {"version": pack_command.run(parser.parse_args([folder, out, *flags])).fields["version"]}
