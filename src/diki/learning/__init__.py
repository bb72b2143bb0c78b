"""Learning a task and answering from tasks: tensors in, tensors out."""
