"""Queries in, outputs out: the buffer, the scheduler and the loop. No torch, no Flask."""
