"""deepspeed --num_gpus 2 launch/run_generate.py [options]"""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # a clone runs its own code
    from engine.commands.main import run_rank

    run_rank("generate", sys.argv[1:])
