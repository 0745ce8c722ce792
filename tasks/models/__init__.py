"""What is known about a model, and where its files are."""
