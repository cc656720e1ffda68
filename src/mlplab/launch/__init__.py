"""Starting, resuming and extending runs and sweeps. Start reading at session.py.

A sweeper (sweepers.py) requests trials, the plan (planner.py) writes their directories, an executor (launchers.py)
trains them, and results.py writes the summaries. The parent process of a sweep does not import torch.
"""
