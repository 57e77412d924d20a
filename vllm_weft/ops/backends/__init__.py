"""Backends: packages whose modules are named after the op files that they implement."""
