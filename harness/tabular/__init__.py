"""CSV files as people save them, for tables of ops and of training runs alike."""
