"""When things run: the schedule, catch-up, signals and systemd."""
