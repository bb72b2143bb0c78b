"""A task, with a file for each of its components. Start at `learn`, `task` or `routing`."""
