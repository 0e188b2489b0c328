"""Where a finished run goes: log, history, alerts and metrics."""
