"""What gpuwrap adds to a launch and to a pass-through, against what Python costs anyway.

Run it with the Python that gpuwrap is installed for. Without an NVIDIA driver it uses the tests'
stand-in with eight cards, which needs a C compiler and the `test` extra.
"""

import argparse
import os
import platform
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

GPUWRAP = str(Path(sys.executable).with_name("gpuwrap"))


def stand_in(folder):
    sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
    from rig import driver

    driver.install(driver.build(folder), folder, list(map(driver.card, range(8))))
    return {"LD_LIBRARY_PATH": str(folder)}


def milliseconds(words, environment):
    time.sleep(0.02)  # Let the last run's keeper leave.
    began = time.perf_counter()
    subprocess.run(words, env=environment, check=True)
    return (time.perf_counter() - began) * 1000


def compare(name, words, code, target, environment, runs):
    """Alternate the two commands, so that a change in the machine's load meets both."""
    pair = words, [sys.executable, "-c", code]
    samples = [[milliseconds(each, environment) for each in pair] for _ in range(3 + runs)][3:]
    ours, baseline = map(statistics.median, zip(*samples, strict=True))
    ratio = f"{ours / baseline:.2f}x (target {target}x)"
    print(f"{name:14}{ours:6.1f} ms   {ratio}   python -c {code!r}: {baseline:.1f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100)
    runs = parser.parse_args().runs
    real = os.path.exists("/dev/nvidiactl")
    print(f"Medians of {runs} runs; Python {platform.python_version()}; {os.cpu_count()} cores;")
    print("the real driver" if real else "a stand-in driver with 8 cards")

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # A runtime that takes no time leaves only gpuwrap's share to measure.
        (folder / "docker").symlink_to(shutil.which("true"))
        environment = {**os.environ, "GPUWRAP_STATE_DIR": f"{folder}/state"}
        environment |= {} if real else stand_in(folder)
        launch, listing = [GPUWRAP, "exec", "true"], [GPUWRAP, f"{folder}/docker", "ps"]
        compare("launch", launch, "import filelock, pynvml", 1.3, environment, runs)
        compare("pass-through", listing, "pass", 2, environment, runs)


if __name__ == "__main__":
    main()
