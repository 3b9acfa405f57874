"""Generated stubs of the `kvmesh.v1` services."""
