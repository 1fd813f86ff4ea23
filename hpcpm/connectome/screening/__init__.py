"""Selecting edges, exactly, for many outcomes, shuffles and folds in one pass over the data.

A fast screen in 16-bit integers decides most edges, and the rest get their exact correlation.
There are two screens: a walk for Spearman with few columns, and otherwise a product.

column
    One outcome under one shuffle.
level
    A threshold or a sparsity. Levels run from the loosest to the strictest.
cutoff
    The correlation that an edge must pass, as (fold, column, sign, level). An edge is positive if
    r exceeds the first sign's, and negative if -r exceeds the second's.
row
    One edge's or one column's values for every subject, or their ranks for Spearman.
proxy
    A row over the whole sample, as 16-bit integers. It is the same in every fold, so a training
    sum is the sum over everyone less that over the test subjects.
error bound
    How far a row's proxy can move a correlation from the exact one, in one fold.
borderline
    An edge whose proxy's correlation is within the error bounds of a cutoff. To *settle* it is to
    decide it by its exact correlation.
bits, codes
    Two ways to say at which levels, and with which sign, an edge is selected. See selection_codes.
strength
    A subject's sum over the selected edges of one sign.
band
    The edges for which some level is the strictest that they pass.
strip
    A few subjects' values of a slab's edges.
slab, tile
    The edges that are in memory at once, and those that are in the CPU's cache at once.
run
    Rows that lie side by side in memory, one in each lane, so that they are worked on together.
lane
    One element of a CPU's vector.
"""
