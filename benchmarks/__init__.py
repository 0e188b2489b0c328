"""maintd beside the plain cron script and Hermes's own upkeep, measured in one run. See docs/performance.md."""
