"""Finding out what a model does: `explain`, the self-check, and memory."""
