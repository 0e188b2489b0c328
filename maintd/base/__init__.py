"""What every other part stands on: the clock, private files, work files, disks and units."""
