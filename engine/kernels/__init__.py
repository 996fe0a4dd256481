"""The arithmetic that dominates a step. Each GPU kernel has a twin that runs anywhere."""
