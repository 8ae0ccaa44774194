"""The fitted cost model: an analytical formula (a law) for each kind of op, plus a residual."""
