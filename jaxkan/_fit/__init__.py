"""`fit`: its arguments, data, recipe, schedules and checkpoints, around the one loop in `loop`."""
