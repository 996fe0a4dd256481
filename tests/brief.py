"""Loaded by the server that forks the tests' ranks, whose probes would take half of a tiny run."""

from engine.runtime import links, timing

timing.POINT_SECONDS = 0
timing.PROBE_BYTES = links.LARGE_BYTES = 2**18
