"""A small compiler for Transformer stacks.

    modules --describe--> StackSpec --lower--> Plan --> a back end runs it

A model gets its `Stack` from `stack.prepare`, which describes and lowers again only when a guard
has seen a change. It describes its masks as a `Batch`, `lay_out` decides whether the batch is
packed, and `run_stack` does the rest.
"""
