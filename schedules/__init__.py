"""Per-target schedules."""
