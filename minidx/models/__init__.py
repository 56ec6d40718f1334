"""Built nets: their weights, their compiled passes, their checks of data and their files."""
