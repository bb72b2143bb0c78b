"""Teaching a bank by hand: its pictures, an inbox, undo, and learning in the background.

A task's file says which class each example has. Its catalogue holds the pictures, and the labels
that were given and are not learned yet. An action writes to the catalogue and is then safe, and
the learner brings the task's file into line. Start at `routes`.
"""
