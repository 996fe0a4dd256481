"""What a run shows: the plan, progress, metrics and timelines."""
