"""dask's scheduler, the relay, the network and TLS; `Cluster`."""
