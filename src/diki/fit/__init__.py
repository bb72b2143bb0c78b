"""Learning and updating a task, in memory. Start at `learn`, `update` and `derive`."""
