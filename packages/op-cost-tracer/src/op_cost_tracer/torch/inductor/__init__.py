"""What `torch.compile` makes of the ops that a trace recorded one by one.

Nothing is compiled. The three steps follow Inductor's own: `nodes` rewrites the ops so that none
changes a value, `saving` chooses what the backward pass reads and what it computes again, and
`kernels` fuses the rest.
"""
