"""One description of a Transformer stack, and one runner for it.

A model describes its modules as a `StackSpec` and its masks as a `Batch`. `lay_out` decides whether
the batch is packed, and `run_stack` does the rest.
"""
