"""What is observed in tensors, one module per Statistic."""
