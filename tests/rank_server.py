"""The server from which ranks are forked imports this, and nothing else does."""

from tests import processes, start_up  # noqa: F401

start_up.import_what_runs_need()
start_up.remember_entry_points()
start_up.freeze_imports()
