"""Commands that install, run and administer Berth."""
