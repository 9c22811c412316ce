"""What `accelerate launch` starts."""

from roundhouse.training.image.trainer.loop import train
from roundhouse.training.processes.ranks import run_rank

if __name__ == "__main__":
    run_rank(train)
