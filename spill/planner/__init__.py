"""From logical nodes to the operators that run, here or on a cluster. `planning.py` leads."""
