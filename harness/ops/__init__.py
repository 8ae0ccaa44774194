"""What an op is: its category, its dimension labels, its work and what it saves for backward."""
