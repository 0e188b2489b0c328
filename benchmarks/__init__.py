"""maintd beside a cron script, Litestream and Hermes's own upkeep. See docs/internals/performance.md."""
