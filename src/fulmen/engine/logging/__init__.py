"""What is logged: weighted means, evaluation results and monitored values."""
