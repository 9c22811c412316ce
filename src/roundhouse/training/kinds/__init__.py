"""What differs between the kinds of job. `queue.py` does the rest."""
