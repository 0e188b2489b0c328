"""Making search indexes: online for the weekly job and the ladder, and directly in a private copy."""
