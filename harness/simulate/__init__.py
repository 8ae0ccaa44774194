"""From a rank program and a layout to the time of a step and its peak memory."""
