"""Docker Compose. It runs on a private socket (see `docker_api`), and no file is changed.

Before it starts, `line` and `project` find out what it has been told, `plan` which containers that
concerns, and `up` waits for all their cards at once. Each container then takes over its slot.
"""
