"""A private socket in front of the Docker daemon, for Compose, pipelines and jobs under `exec`.

`server` gives each request to one of its `workers`. `handler` passes most on to the daemon. For one
that creates or starts a container with cards, the worker stands where `gpuwrap docker run` would.
"""
