"""Docker Compose. It runs on a private socket (see `gpuwrap.docker_api`), and no file is changed.

Before it starts, `line` and `project` find out which containers it will start, and `plan` waits for
all their cards at once. Each container then takes its part: see `launch.project`.
"""
