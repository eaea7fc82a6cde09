"""The body of the API's `POST /containers/create`, read as a `docker run` line and written back.

So one piece of code decides about the cards of both. The line has only what bears on GPUs.
"""

import json
from collections.abc import Iterator
from typing import Any

from gpuwrap import flags
from gpuwrap.console import quoted
from gpuwrap.errors import Refusal
from gpuwrap.runtimes import gpu_flags
from gpuwrap.runtimes.docker import replica
from gpuwrap.runtimes.docker.launch import RUN

Json = dict[str, Any]

_ATTACHING = "DeviceRequests Devices Runtime"
_HOST = f"{_ATTACHING} Annotations Binds DeviceCgroupRules GroupAdd Mounts Privileged RestartPolicy"
_REQUEST = "Capabilities Count DeviceIDs Driver Options"
_DEVICE = "PathOnHost PathInContainer CgroupPermissions"


class Malformed(Refusal):
    def __init__(self, why: str) -> None:
        super().__init__(f"cannot tell whether this request asks for GPUs, since {why}")


class Body:
    def __init__(self, fields: object, name: str = "") -> None:
        self._fields = named(fields, f"Env HostConfig Image Labels {_ATTACHING}")
        self._host = named(self._fields.get("HostConfig"), _HOST)
        # Older daemons take these from the top level, if there is no HostConfig.
        if not self._host and any(map(self._fields.get, _ATTACHING.split())):
            raise Malformed("it has devices or a runtime outside HostConfig")
        self._variables = _listed(self._fields, "Env", str)
        self._requests = [named(e, _REQUEST) for e in _listed(self._host, "DeviceRequests", dict)]
        devices = [named(each, _DEVICE) for each in _listed(self._host, "Devices", dict)]
        self._devices = {":".join(f"{e.get(k, '')}" for k in _DEVICE.split()): e for e in devices}
        self.labels = named(self._fields.get("Labels"), "")
        self.image = str(self._fields.get("Image") or "")
        self.replica = replica.of(self.labels)
        options = [f"--{option}={value}" for option, value in self._options() if value]
        self.words = ["docker", "run", f"--name={name}", *options, "--", self.image]

    def rewritten(self, words: list[str], environment: dict[str, str]) -> bytes:
        """The body for a changed line. As in the client, `-e NAME` takes a value from outside."""
        options, _ = RUN.scan(words[2:], "docker run")
        variables = {each: each for each in self._variables if "=" not in each}
        for entry in flags.values(options, "env"):
            name = entry.partition("=")[0]
            is_copied = entry == name and name in environment
            variables[name] = f"{name}={environment[name]}" if is_copied else entry

        devices = flags.values(options, "device")
        requests = list(map(self._request, flags.values(options, "gpus")))
        names = [name for name in self._cdi_names() if not gpu_flags.is_cdi_gpu(name)]
        if names := [*names, *filter(gpu_flags.is_cdi_gpu, devices)]:
            requests.append({"Driver": "cdi", "DeviceIDs": names})
        nodes = [each for each in devices if not gpu_flags.is_cdi_gpu(each)]
        ours = {
            "DeviceRequests": requests,
            "Devices": [self._devices.get(node) or _mapping(node) for node in nodes],
            "GroupAdd": flags.values(options, "group-add"),
            "Runtime": flags.last(options, "runtime"),
        }
        host = self._host | {k: value for k, value in ours.items() if value or self._host.get(k)}
        labels = self.labels | dict(each.split("=", 1) for each in flags.values(options, "label"))
        changes = {"Env": list(variables.values()), "HostConfig": host, "Labels": labels}
        return json.dumps(self._fields | changes).encode()

    def _options(self) -> Iterator[tuple[str, object]]:
        host = self._host
        yield "runtime", host.get("Runtime")
        yield "privileged", host.get("Privileged")
        yield "restart", named(host.get("RestartPolicy"), "Name").get("Name")
        # A name alone unsets the image's variable, where on the line it would copy the caller's.
        yield from (("env", each) for each in self._variables if "=" in each)
        yield from (("gpus", self._as_flag(each)) for each in self._requests if not _is_cdi(each))
        yield from (("device", each) for each in filter(gpu_flags.is_cdi_gpu, self._cdi_names()))
        yield from (("device", each) for each in self._devices)
        yield from (("device-cgroup-rule", e) for e in _listed(host, "DeviceCgroupRules", str))
        yield from (("group-add", each) for each in _listed(host, "GroupAdd", str))
        yield from (("annotation", each) for each in named(host.get("Annotations"), "").values())
        yield from (("volume", each) for each in _listed(host, "Binds", str))
        for mount in (named(each, "Source Target") for each in _listed(host, "Mounts", dict)):
            yield "volume", f"{mount.get('Source', '')}:{mount.get('Target', '')}"

    def _cdi_names(self) -> list[str]:
        return [n for e in filter(_is_cdi, self._requests) for n in _listed(e, "DeviceIDs", str)]

    def _as_flag(self, request: Json) -> str:
        """A DeviceRequest as the value of --gpus."""
        count, ids = request.get("Count") or 0, _listed(request, "DeviceIDs", str)
        if type(count) is not int or (count and ids):
            raise Malformed("a DeviceRequest's Count is no number, or comes with DeviceIDs")
        if ids or (self.replica and not count):  # Compose writes 0 only where the file has it.
            fields = [f"device={','.join(ids) or 'none'}"]
        else:  # Programs leave the count out to get what the image's variable says, which is all.
            fields = [str(count) if count > 0 else "all"]
        wanted = next(iter(_listed(request, "Capabilities", list)), ())
        if capabilities := [str(each) for each in wanted if each != "gpu"]:
            fields.append(f"capabilities={','.join(capabilities)}")
        if request.get("Driver") not in (None, "", "nvidia"):
            fields.append(f"driver={request['Driver']}")
        return gpu_flags.csv_record(fields)

    def _request(self, value: str) -> Json:
        """A value of --gpus as a DeviceRequest."""
        if own := [e for e in self._requests if not _is_cdi(e) and self._as_flag(e) == value]:
            return own[0]
        flag = gpu_flags.from_gpus(value)
        settings = dict(field.split("=", 1) for field in flag.settings)
        capabilities = [*filter(None, settings.get("capabilities", "").split(",")), "gpu"]
        first = next((each for each in self._requests if each.get("Driver") == "nvidia"), {})
        return first | {"Count": 0, "DeviceIDs": flag.names, "Capabilities": [capabilities]}


def parse(data: bytes) -> object:
    """The daemon would merge the values of a repeated key, so that is refused."""

    def unique(pairs: list[tuple[str, object]]) -> Json:
        if len(fields := dict(pairs)) < len(pairs):
            raise Malformed("it has the same key twice")
        return fields

    try:
        return json.loads(data.decode(), object_pairs_hook=unique)
    except (ValueError, RecursionError):
        raise Malformed("it is not JSON") from None


def named(value: object, names: str) -> Json:
    """An object, with these keys spelled as here. The daemon takes them in any letter case."""
    if not isinstance(value, dict | None):
        raise Malformed(f"it has {quoted(json.dumps(value))} in place of an object")
    proper = {name.casefold(): name for name in names.split()}
    fields = {str(proper.get(key.casefold(), key)): each for key, each in (value or {}).items()}
    if len(fields) < len(value or {}):
        raise Malformed("it has the same key twice")
    return fields


def _listed(fields: Json, name: str, kind: type) -> list[Any]:
    found = [] if fields.get(name) is None else fields[name]
    if not (isinstance(found, list) and all(isinstance(each, kind) for each in found)):
        raise Malformed(f"its {name} is not a list of the right kind")
    return found


def _is_cdi(request: Json) -> bool:
    return request.get("Driver") == "cdi"


def _mapping(node: str) -> Json:
    return {"PathOnHost": node, "PathInContainer": node, "CgroupPermissions": "rwm"}
