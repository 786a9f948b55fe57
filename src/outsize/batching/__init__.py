"""`outsize batch`: a file of requests, answered for throughput."""
