"""A private socket in front of the Docker daemon, for Compose, pipelines and jobs under `exec`.

`server` forks a process for each request. `handler` passes most on to the daemon. For one that
creates or starts a container, that process stands where `gpuwrap docker run` would.
"""
