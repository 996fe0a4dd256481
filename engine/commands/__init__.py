"""What users run. Each command reads top to bottom."""
