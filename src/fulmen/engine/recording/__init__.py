"""What is logged: means, metrics, monitored values and the table of optimizers."""
