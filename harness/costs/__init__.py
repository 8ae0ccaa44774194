"""The cost table, the devices' datasheets, and prices that say where they came from."""
