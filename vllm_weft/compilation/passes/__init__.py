"""One pass in each file. The registry finds each subclass of `Pass` that has a name."""
