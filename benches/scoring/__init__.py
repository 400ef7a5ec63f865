"""The parts of `budgets`."""
