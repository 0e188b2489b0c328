"""Settings, the file they come from, and the databases they apply to."""
