"""JSON for layers, losses, optimizers and schedules. pydantic checks each object strictly."""
