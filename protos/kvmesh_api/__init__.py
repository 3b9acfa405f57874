"""The contract between the parts of kvmesh: services, keys, errors and limits."""

# Here and not in package metadata, so that a checkout runs without being installed.
VERSION = "0.1.0"
