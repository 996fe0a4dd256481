"""Costs, partitioners, schedules and the simulator. Nothing here imports torch."""
