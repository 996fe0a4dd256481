"""A step's spans as text and as a Perfetto trace."""

import json

from ..planning.schedules import Action
from ..planning.simulator import Span

LEGEND = "digits: a micro-batch forward; letters: the same backward; dots: idle"


def draw(spans: list[Span], width: int) -> list[str]:
    """A line of `width` characters for each stage."""
    scale = width / max(span.end for span in spans)
    lines = [["."] * width for _ in range(1 + max(span.stage for span in spans))]
    for stage, (action, work, _), start, end in spans:
        if action is Action.COMPUTE:
            mark = ("abcdefghij" if work.backward else "0123456789")[work.micro_batch % 10]
            for column in range(round(start * scale), round(end * scale)):
                lines[stage][column] = mark
    return ["".join(line) for line in lines]


def trace(spans: list[Span]) -> str:
    """Chrome's trace format: a process for each stage, with transfers on tracks of their own."""
    events: list[dict[str, object]] = []
    names: dict[tuple[int, int], str] = {}
    for stage, (action, work, peer), start, end in spans:
        track, label = 0, "compute"
        if action is Action.RECEIVE:
            track, label = (
                (1, "waiting for input") if peer == stage else (2 + peer, f"from stage {peer}")
            )
        names[stage, track] = label
        name = f"{'backward' if work.backward else 'forward'} {work.micro_batch}"
        first, last = round(start * 1e6), round(end * 1e6)
        events.append(
            {"name": name, "cat": action.value, "ph": "X", "pid": stage, "tid": track,
             "ts": first, "dur": last - first, "args": work._asdict()}
        )  # fmt: skip
    for (stage, track), label in names.items():
        for kind, name in (("process_name", f"stage {stage}"), ("thread_name", label)):
            events.append(
                {"name": kind, "ph": "M", "pid": stage, "tid": track, "args": {"name": name}}
            )
    return json.dumps({"traceEvents": events})
