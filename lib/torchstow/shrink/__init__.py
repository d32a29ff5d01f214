"""Spending a budget of bytes, or of error, on the weights where it does the most good."""
