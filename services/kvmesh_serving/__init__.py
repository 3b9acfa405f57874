"""What every kvmesh server needs: start and stop, TLS and roles, errors, metrics and logs."""
