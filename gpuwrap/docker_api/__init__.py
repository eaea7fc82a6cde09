"""A private socket in front of the Docker daemon, for Compose and for a pipeline's API clients.

`server` passes requests through to the daemon. One that creates or starts a container goes to an
`agent`: a process that stands where `gpuwrap docker run` would, and runs `cli/api_call.py`.
"""
