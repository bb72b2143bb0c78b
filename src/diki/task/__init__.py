"""What a task is: its classes, examples, gate and head. Tensors in, tensors out."""
