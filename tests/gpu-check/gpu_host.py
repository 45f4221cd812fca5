"""Find out what this host allows, and run gputrace and the workloads on it."""

import json
import os
import shutil
import subprocess
import sys
from functools import cached_property
from pathlib import Path

PACK = Path(__file__).resolve().parent
IS_SIMULATED = "GPUSIM_STATE" in os.environ
MIB = 1 << 20
PATIENCE_SECONDS = 240

PASS, FAIL, SKIPPED = "pass", "FAIL", "skipped"
# For a question about NVIDIA's software, which has no right answer.
OBSERVED = "observed"


class Skip(Exception):
    """The reason why a check cannot be made here."""


def pass_if(is_right):
    return PASS if is_right else FAIL


def peak(report, metric):
    return report["tree"]["peak"][metric]


def show(figure):
    if figure["bytes"] is None:
        return f"unavailable ({figure['reason']})"
    return f"{figure['bytes']:,} ({figure['quality']})"


def python(script, *arguments):
    return [sys.executable, PACK / script, *arguments]


def shared_runtime():
    """NVIDIA's runtime cannot run over the simulated driver, which brings its own."""
    if not IS_SIMULATED:
        return PACK / "libcudart.so.12"
    directories = os.environ["LD_LIBRARY_PATH"].split(":")
    return next(path for it in directories for path in Path(it).glob("libcudart.so.*"))


def last_json(output):
    return json.loads([line for line in output.splitlines() if line.startswith("{")][-1])


class Host:
    def __init__(self, reports_directory, may_sudo):
        self.reports_directory = reports_directory
        self.check_name = "host"
        self._uses_sudo = os.geteuid() != 0 and may_sudo and _can_sudo()
        os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
        try:
            report, _ = self.trace(["true"])
        except (OSError, RuntimeError) as error:
            sys.exit(f"gputrace does not run here; build the pack on a like system: {error}")
        self.devices = report["devices"]
        self._sources = {source["name"]: source for source in report["coverage"]["sources"]}
        self.has_probes = self._sources["allocator_probes"]["active"]
        facts = report["host"]
        names = ", ".join(str(device["name"]) for device in self.devices) or "no GPU known to NVML"
        self.description = (
            ("SIMULATED: this tests the checks and says nothing of a GPU. " * IS_SIMULATED)
            + f"{names}; driver {facts['driver_version']}; Linux {facts['kernel']} on "
            + f"{facts['architecture']}; eBPF {'works' if self.has_probes else 'is not available'}."
        )

    def need_gpu(self):
        if self._gpu_problem:
            raise Skip(f"no GPU: {self._gpu_problem}")

    def need_source(self, name):
        self.need_gpu()
        if not self._sources[name]["active"]:
            raise Skip(f"no {name.replace('_', ' ')}: {self._sources[name]['reason']}")

    def need_probes(self):
        self.need_source("allocator_probes")

    def need_torch(self):
        self.need_gpu()
        if self._torch_problem:
            raise Skip(f"no PyTorch for this GPU in {sys.executable}: {self._torch_problem}")

    @cached_property
    def _gpu_problem(self):
        return self._problem([PACK / "workload", "device 0"])

    @cached_property
    def _torch_problem(self):
        return self._problem([sys.executable, "-c", "import torch; torch.ones(1, device='cuda')"])

    def _problem(self, command):
        try:
            self.run(command)
        except RuntimeError as error:
            return str(error)
        return None

    def run(self, command, variables=None, as_root=False, exit_code=0):
        """Run a command to its end, log what it printed, and give its standard output."""
        settings = dict(variables or {})
        prefix = []
        if as_root and self._uses_sudo:
            prefix = ["sudo", "-n", "--preserve-env"]
            # sudo drops these even so.
            kept = ("HOME", "LD_LIBRARY_PATH", "PATH", "PYTHONPATH")
            settings = {name: os.environ[name] for name in kept if name in os.environ} | settings
        done = subprocess.run(
            [*prefix, "env", *(f"{name}={value}" for name, value in settings.items()), *command],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=PATIENCE_SECONDS,
        )
        with open(self.reports_directory / f"{self.check_name}.log", "a", encoding="utf-8") as log:
            print("$", *command, f"\n{done.stdout}{done.stderr}", file=log)
        if done.returncode != exit_code:
            # gputrace's summary follows the job's own last words.
            complaint = done.stderr.split("\ngputrace: ")[0].strip().splitlines() or ["no message"]
            raise RuntimeError(f"{complaint[-1]} (exit status {done.returncode})")
        return done.stdout

    def gputrace(self, arguments, **settings):
        """Give the JSON report and the job's standard output."""
        path = self.reports_directory / f"{self.check_name}.json"
        path.unlink(missing_ok=True)
        output = self.run([PACK / "gputrace", "-o", path, *arguments], as_root=True, **settings)
        return json.loads(path.read_text(encoding="utf-8")), output

    def trace(self, job, **settings):
        return self.gputrace(["--", *job], **settings)

    def experiment(self, name, as_root=True):
        """Give the findings of a function in experiments.py."""
        findings = last_json(self.run(python("experiments.py", name), as_root=as_root))
        if "skipped" in findings:
            raise Skip(findings["skipped"])
        return findings


def _can_sudo():
    command = ["sudo", "-n", "--preserve-env", "true"]
    return bool(shutil.which("sudo")) and not subprocess.run(command, capture_output=True).returncode
