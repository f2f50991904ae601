"""This package retrains on new data without forgetting, and without risking the saved model."""
