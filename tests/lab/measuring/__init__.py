"""The parts of `measure`."""
