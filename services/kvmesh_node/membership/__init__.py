"""The node as a member of a cluster: it reports its chunks and engines, and asks where other chunks are."""
