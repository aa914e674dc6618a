"""What happened to a run, and where that is recorded: a file, Python's logging, Cloud Logging."""

from durax.logging.events import EventLog, read_events
from durax.logging.json_lines import JsonLinesWriter, iterate_json_lines, read_json_lines

__all__ = ["EventLog", "JsonLinesWriter", "iterate_json_lines", "read_events", "read_json_lines"]
