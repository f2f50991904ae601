"""This package holds what is logged: weighted means, evaluation results and monitored values."""
