"""What is wrong with the values of one checkpoint: `akg-compare check`."""
