"""The fitted cost model: a physical law for each kind of op, and a residual on top of it."""
