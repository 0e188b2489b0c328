"""History coming back: a whole store, one session, or what a repair or restore replaced."""
