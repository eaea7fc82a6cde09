"""One run of `gpuwrap pipeline`: its temporary folder of shims, and the engine's environment."""

import glob
import json
import os
import shlex
import shutil
import tempfile
import time
from contextlib import ExitStack, suppress
from hashlib import sha256
from pathlib import Path
from typing import NoReturn

from gpuwrap import console
from gpuwrap.engines import ENGINES, NEXTFLOW_BY_PATH, hook_files
from gpuwrap.engines.helper import Helper
from gpuwrap.engines.table import Table
from gpuwrap.errors import Refusal
from gpuwrap.gpus import schedulers, vendors
from gpuwrap.settings.sources import PIPELINE_LIST
from gpuwrap.settings.values import Settings
from gpuwrap.shims import run_folder, script
from gpuwrap.shims.stored import Shim
from gpuwrap.system import programs, signals

_UNUSED_SECONDS = 90 * 86400


class Pipeline:
    """An engine's `prepare` may change `words` and `environment` before `start`."""

    def __init__(
        self,
        words: list[str],
        environment: dict[str, str],
        options: dict[str, str],
        settings: Settings,
        run_id: str,
    ) -> None:
        allowed = script.pool_to_store(settings)
        self.words = words
        self.settings = settings
        # The options are GPUWRAP_* variables. The shims store them, so the engine needs none.
        self.environment = {k: v for k, v in environment.items() if k not in options}
        self.cards = allowed.usable if allowed else ()
        self.console = console.Console(settings.verbosity)
        self.shim = script.for_caller(options, allowed, environment)
        self._id = run_id
        self._until_started = ExitStack()

    def __enter__(self) -> "Pipeline":
        """Make the run's folder. It is removed if gpuwrap ends before it has become the engine."""
        try:  # In the current folder, which is the one that compute nodes most likely share.
            self.folder = os.path.abspath(f".gpuwrap-{self._id}")
            os.mkdir(self.folder, 0o700)
        except OSError as error:
            raise Refusal(
                f"cannot make a folder for the shims in the current one: {error.strerror}",
                "Start the pipeline from a folder that you can write to.",
            ) from None
        self._until_started.callback(self._delete_folder)
        self._until_started.enter_context(signals.before_dying(lambda _: self._delete_folder()))
        self.shim = self.shim._replace(notices=os.path.join(self.folder, "notices"))
        return self

    def __exit__(self, *_: object) -> None:
        self._until_started.close()

    def install_shims(self, *, for_script: bool) -> None:
        """Write the shims, put them on the engine's PATH, and tell the engine the pool."""
        environment = self.environment
        # Otherwise `git clean` and `git stash -u` would remove the shims.
        Path(self.folder, ".gitignore").write_text("*\n")
        Path(self.shim.notices).touch()
        if not (runtimes := script.installed_runtimes(environment)):
            self.console.note("no container runtime is on PATH, so none gets a shim")
        names = [*runtimes, script.HOST_SHIM]
        if for_script:  # An engine that the script starts gets a `pipeline` of its own.
            names += [name for name in ENGINES if programs.locate(name, environment)]
            names.append(NEXTFLOW_BY_PATH)
        script.save(self.folder, script.texts(names, self.shim, environment))
        fallback = self._write_fallback_shims(names, for_script=for_script)
        environment["PATH"] = ":".join([self.folder, fallback, *os.get_exec_path(environment)])
        if for_script:
            environment["BASH_ENV"] = script.as_bash_env(f"{fallback}/bash-env")

        # Some engines start only as many GPU tasks as this list has cards. It also keeps a program
        # that goes through no shim inside the pool.
        in_pool = {card.vendor for card in self.cards}
        if vendor := next((each for each in vendors.every() if each.name in in_pool), None):
            for name in vendor.all_lists:
                environment.pop(name, None)
            own = (card for card in self.cards if card.vendor == vendor.name)
            environment[vendor.mask] = ",".join(card.selector or card.uuid for card in own)
            environment[PIPELINE_LIST] = environment[vendor.mask]

    def _write_fallback_shims(self, names: list[str], *, for_script: bool) -> str:
        """Write shims for tasks that start after the run's folder is deleted. Return their folder.

        A script may leave such a task in the background, or submit it to a scheduler. The folder
        is named after its content, so runs with the same options and pool share it.
        """
        environment = self.environment
        options = {name: text for name, text in self.shim.options.items() if name != "GPUWRAP_NAME"}
        shim = Shim(options=options, state_dir=self.shim.state_dir)
        # A scheduler's job has a pool anyway, and storing it would make a new folder for each job.
        if self.shim.pool and not schedulers.job(environment):
            pool = self.shim.pool._replace(source="", remedy="")
            shim = shim._replace(pool=pool, host_and_job=self.shim.host_and_job)
        self._fallback_shims = script.texts(names, shim, environment)
        files = dict(self._fallback_shims)
        if for_script:
            own = environment.get("BASH_ENV", "")
            path = shlex.quote(os.path.expandvars(own))
            files["bash-env"] = (
                f"if [[ -r {path} ]]; then source {path}; fi\n"
                f"gpuwrap_own_bash_env={shlex.quote(own)}\n"
            ) + (Path(__file__).parent / "nextflow/bash_env.bash").read_text()
        home = environment.get("HOME") or os.path.expanduser("~")
        cache = environment.get("XDG_CACHE_HOME") or os.path.join(home, ".cache")
        _remove_unused(f"{cache}/gpuwrap")
        digest = sha256(ascii(files).encode()).hexdigest()[:16]
        try:
            return script.save(os.path.abspath(f"{cache}/gpuwrap/shims-{digest}"), files)
        except Refusal:  # A service's user may have no home.
            return script.save(tempfile.mkdtemp(prefix="gpuwrap-shims-"), files)

    def copy_hook(self, source: Path, name: str, **settings: int | str) -> Path:
        """Copy code for the engine's own Python into the run's folder, with settings beside it."""
        (copy := Path(self.folder, name)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, copy)
        common = {
            "hook_files": shutil.copy(hook_files.__file__, self.folder),
            "host_shim": f"{self.folder}/{script.HOST_SHIM}",
            "cancel_file": f"{self.folder}/{run_folder.CANCEL_FILE}",
            "no_cards": vendors.no_cards(),
        }
        copy.with_suffix(".json").write_text(json.dumps(common | settings))
        return copy

    def start(self) -> NoReturn:
        """Fork the helper that shows the tasks' notices and cleans up, and exec the engine."""
        path = programs.require(self.words[0], self.environment)
        run_folder.note_engine(self.shim.notices)
        table = Table(self.folder, self._id, self.settings)
        Helper(self.shim.notices, self._fallback_shims, table).start()
        programs.execute(path, self.words, self.environment)

    def _delete_folder(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


def _remove_unused(cache: str) -> None:
    """Remove the fallback shims that no run has written for a long time."""
    for folder in glob.glob(f"{glob.escape(cache)}/shims-*"):
        with suppress(OSError):
            if time.time() - os.stat(folder).st_mtime > _UNUSED_SECONDS:
                shutil.rmtree(folder)
