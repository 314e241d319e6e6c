"""What a task trains, and from which model."""
