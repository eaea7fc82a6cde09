"""The bodies of the API's `POST /containers/create` and `POST /containers/NAME/exec`."""

import json
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from gpuwrap.console import quoted
from gpuwrap.errors import Refusal
from gpuwrap.runtimes import gpu_flags
from gpuwrap.runtimes.docker import replica
from gpuwrap.runtimes.gpu_flags import GpuFlag
from gpuwrap.runtimes.oci import policies
from gpuwrap.runtimes.oci.config import Config, node_of
from gpuwrap.runtimes.oci.edits import REPLACED_VARIABLES, Edits

Json = dict[str, Any]

_ATTACHING = "DeviceRequests Devices Runtime"
_HOST = f"""{_ATTACHING}
    Annotations Binds CapAdd DeviceCgroupRules GroupAdd Mounts Privileged RestartPolicy
"""
_REQUEST = "Capabilities Count DeviceIDs Driver Options"


class Malformed(Refusal):
    def __init__(self, why: str) -> None:
        super().__init__(f"cannot tell whether this request asks for GPUs, since {why}")


class _Body:
    def __init__(self, fields: object, names: str) -> None:
        """`names` are the keys that are read besides Env."""
        self._fields = named(fields, f"Env {names}")
        self._entries = _listed(self._fields, "Env", str)
        # A name alone unsets the image's variable, where on a line it would copy the caller's.
        self.variables = dict(each.split("=", 1) for each in self._entries if "=" in each)

    def with_variables(self, variables: Mapping[str, str]) -> bytes:
        """The body with these variables set, and nothing else changed."""
        changes = {"Env": self._env(variables)} if variables else {}
        return json.dumps(self._fields | changes).encode()

    def _env(self, variables: Mapping[str, str], dropped: Collection[str] = ()) -> list[str]:
        gone = {*variables, *dropped}
        kept = [each for each in self._entries if each.partition("=")[0] not in gone]
        return [*kept, *(f"{name}={value}" for name, value in variables.items())]


class ExecBody(_Body):
    def __init__(self, fields: object) -> None:
        super().__init__(fields, "Cmd")
        self.words: list[str] = _listed(self._fields, "Cmd", str)


class CreateBody(_Body):
    def __init__(self, fields: object) -> None:
        super().__init__(fields, f"HostConfig Image Labels {_ATTACHING}")
        self._host = host = named(self._fields.get("HostConfig"), _HOST)
        # Older daemons take these from the top level, if there is no HostConfig.
        if not host and any(map(self._fields.get, _ATTACHING.split())):
            raise Malformed("it has devices or a runtime outside HostConfig")
        requests = [named(each, _REQUEST) for each in _listed(host, "DeviceRequests", dict)]
        self._requests = [each for each in requests if not _is_cdi(each)]
        self._cdi_names = [
            name for each in filter(_is_cdi, requests) for name in _listed(each, "DeviceIDs", str)
        ]
        self._devices = [named(each, "PathOnHost") for each in _listed(host, "Devices", dict)]
        self.labels = named(self._fields.get("Labels"), "")
        self.image = str(self._fields.get("Image") or "")
        self.replica = replica.of(self.labels)

        by_cdi = filter(None, map(gpu_flags.from_device, self._cdi_names))
        self.config = Config(
            gpu_flags=(*map(self._read_request, self._requests), *by_cdi),
            uses_gpus_option=bool(self._requests),
            nodes=tuple(map(_node, self._devices)),
            runtime=str(host.get("Runtime") or ""),
            variables=self.variables,
            is_privileged=bool(host.get("Privileged")),
            openings=tuple(self._openings()),
            groups=tuple(_listed(host, "GroupAdd", str)),
            added_capabilities=tuple(_listed(host, "CapAdd", str)),
            restart=policies.from_json(named(host.get("RestartPolicy"), "Name MaximumRetryCount")),
        )

    def apply(self, changes: Edits, environment: dict[str, str]) -> bytes:
        """The body with these changes. Passed variables take their values from `environment`."""
        requests = [self._gpu_request(changes)] if changes.gpus else []
        other_names = [name for name in self._cdi_names if not gpu_flags.is_cdi_gpu(name)]
        if names := [*other_names, *changes.cdi_devices]:
            requests.append({"Driver": "cdi", "DeviceIDs": names})
        devices = [each for each in self._devices if _node(each) not in changes.dropped_nodes]
        ours = {
            "DeviceRequests": requests,
            "Devices": [*devices, *map(_mapping, changes.nodes)],
            "GroupAdd": [*self.config.groups, *changes.groups],
            "Runtime": changes.runtime or ("" if changes.drops_runtime else self.config.runtime),
        }
        host = self._host | {k: value for k, value in ours.items() if value or self._host.get(k)}

        passed = {name: environment[name] for name in changes.passed}
        entries = self._env({**passed, **changes.variables}, {*REPLACED_VARIABLES, *changes.unset})
        fields = {
            "Env": [*entries, *changes.unset],
            "HostConfig": host,
            "Labels": {**self.labels, **changes.labels},
        }
        return json.dumps(self._fields | fields).encode()

    def _openings(self) -> Iterator[tuple[str, str]]:
        host = self._host
        yield from (("device", _node(each)) for each in self._devices)
        yield from (("device-cgroup-rule", e) for e in _listed(host, "DeviceCgroupRules", str))
        yield from (("annotation", str(e)) for e in named(host.get("Annotations"), "").values())
        yield from (("volume", each) for each in _listed(host, "Binds", str))
        for mount in (named(each, "Source Target") for each in _listed(host, "Mounts", dict)):
            yield "volume", f"{mount.get('Source', '')}:{mount.get('Target', '')}"

    def _read_request(self, request: Json) -> GpuFlag:
        count, ids = request.get("Count") or 0, _listed(request, "DeviceIDs", str)
        if type(count) is not int or (count and ids):
            raise Malformed("a DeviceRequest's Count is no number, or comes with DeviceIDs")
        if ids or (self.replica and not count):  # Compose writes 0 only where the file has it.
            fields = {"device": ",".join(ids) or "none"}
        else:  # Programs leave the count out to get what the image's variable says, which is all.
            fields = {"count": str(count) if count > 0 else "all"}
        wanted = next(iter(_listed(request, "Capabilities", list)), ())
        if capabilities := [str(each) for each in wanted if each != "gpu"]:
            fields["capabilities"] = ",".join(capabilities)
        if request.get("Driver") not in (None, "", "nvidia"):
            fields["driver"] = str(request["Driver"])
        # Messages quote a request as the option that people know.
        spelled = [text if key == "count" else f"{key}={text}" for key, text in fields.items()]
        return gpu_flags.from_fields(gpu_flags.spelled_gpus(gpu_flags.csv_record(spelled)), fields)

    def _gpu_request(self, changes: Edits) -> Json:
        """The DeviceRequest for the granted cards. It keeps the driver and options of the old."""
        old = next((each for each in self._requests if each.get("Driver") == "nvidia"), {})
        wanted = changes.gpu_settings.get("capabilities", "").split(",")
        capabilities = [*filter(None, wanted), "gpu"]
        return old | {"Count": 0, "DeviceIDs": list(changes.gpus), "Capabilities": [capabilities]}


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


def with_label(data: bytes, name: str, value: str) -> bytes:
    """The body of a `create`, with one more label."""
    fields = named(parse(data), "Labels")
    labels = named(fields.get("Labels"), "") | {name: value}
    return json.dumps(fields | {"Labels": labels}).encode()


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


def _node(device: Json) -> str:
    return node_of(str(device.get("PathOnHost", "")))
