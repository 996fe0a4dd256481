"""A rank of `train` whose planner believes that activations take half of what they do."""

import sys

from engine.commands.main import train_rank
from engine.planning.memory import Footprint

working = Footprint.working
Footprint.working = lambda *arguments: working(*arguments) // 2
train_rank(sys.argv[1:])
