"""One model over several ranks. Rank 0 runs the engine, and the others follow its orders."""
