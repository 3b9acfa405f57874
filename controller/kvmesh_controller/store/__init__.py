"""Where the records of membership and placement are kept: in etcd, or in memory."""
