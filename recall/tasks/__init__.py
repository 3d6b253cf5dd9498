"""What a model is asked: the Task interface, the recall benchmark, its suites, and cases from a file."""
