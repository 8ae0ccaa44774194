"""A sharding chosen op by op, by an integer program."""
