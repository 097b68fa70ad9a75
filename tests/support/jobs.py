"""Runs `videoinfer run` here or in a process that can be killed, and reads what it wrote."""

import contextlib
import dataclasses
import json
import multiprocessing
import sqlite3

import msgspec
from typer.testing import CliRunner

from videoinfer.cli import app
from videoinfer.jobs.checkpoint_store import CheckpointStore
from videoinfer.runtime.pool_sizes import PoolSizes


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def records(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def summary(out):
    return json.loads((out / "summary.json").read_bytes())


def results(out, pattern="*.jsonl*"):
    return {path.relative_to(out).as_posix(): path.read_bytes() for path in out.rglob(pattern)}


def store_as_format_1(out, fields):
    """Turn a ledger with one entry into one of format 1, whose entry has these fields too."""
    with contextlib.closing(sqlite3.connect(CheckpointStore.path_in(out))) as database:
        [(entry,)] = database.execute("SELECT entry FROM sources")
        entry = msgspec.msgpack.decode(entry) | fields
        with database:
            database.execute("UPDATE sources SET entry = ?", [msgspec.msgpack.encode(entry)])
        database.execute("PRAGMA user_version = 1")


def tuned(**changes):
    """A replacement for PoolSizes.for_device."""
    default = PoolSizes.for_device
    return lambda *arguments: dataclasses.replace(default(*arguments), **changes)


def _run(arguments, changes, stored):
    def telling(ledger, entries, *more, **options):
        store(ledger, entries, *more, **options)
        stored.value |= any(entry.checkpoint for entry in entries)

    store, CheckpointStore.store = CheckpointStore.store, telling
    PoolSizes.for_device = tuned(**changes)
    app(arguments)


def start_command(*arguments, **sizes):
    """Forked from a server that has done the imports, which would take most of the time.

    The process gains `has_checkpoint()`, which is also true once it has ended.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "videoinfer.jobs.run", "numba"])
    stored = context.RawValue("b", 0)
    process = context.Process(target=_run, args=(list(map(str, arguments)), sizes, stored))
    process.start()
    process.has_checkpoint = lambda: stored.value or not process.is_alive()
    return process
