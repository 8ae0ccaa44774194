"""`harness selftest`: what only a GPU can show of harness itself. See docs/selftest.md."""
