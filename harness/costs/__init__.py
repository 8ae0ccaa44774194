"""The cost table, the devices' datasheets, and time estimates that say where they came from."""
