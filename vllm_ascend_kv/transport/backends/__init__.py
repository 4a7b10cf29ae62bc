"""One module for each value of the option `transport`, each with an `open_transport`."""
