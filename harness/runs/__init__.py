"""Tables of training runs: read them, predict each row, and score the predictions."""
