"""The contract between the parts of kvmesh: services, keys, errors and limits."""
