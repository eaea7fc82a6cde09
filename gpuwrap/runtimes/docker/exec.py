"""`docker exec`."""

from functools import cache

from gpuwrap.runtimes.client import Inspection
from gpuwrap.runtimes.docker import settings
from gpuwrap.runtimes.docker.api_launch import ApiLaunch
from gpuwrap.runtimes.docker.body import Body
from gpuwrap.runtimes.docker.tracker import Daemon
from gpuwrap.runtimes.oci.exec import ExecLaunch


class DockerExec(ExecLaunch):
    @cache  # noqa: B019 (a process has one job)
    def tracker(self) -> Daemon:
        return Daemon(settings.socket_of(self.command.client()))

    def launch_of(self, found: Inspection) -> ApiLaunch:
        host, daemon = found["HostConfig"], self.tracker()
        # The container's variables attach cards only under a vendor's runtime, with no request.
        has_runtime = host["Runtime"] in settings.vendors_by_runtime(daemon.info)
        variables = found["Config"]["Env"] if has_runtime and not host["DeviceRequests"] else []
        return ApiLaunch(Body({"Env": variables, "HostConfig": host | {"Runtime": ""}}), daemon, {})
