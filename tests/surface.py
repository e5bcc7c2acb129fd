"""Describes what users' programs can rely on, as plain data that can be stored and compared with a later version."""

import enum
import hashlib
import json
import re
import urllib.request
from pathlib import Path

import h5py
import typer
from prometheus_client.parser import text_string_to_metric_families
from safetensors.numpy import load_file

import maskwork
from maskwork.launcher.cli import app

ROOT = Path(maskwork.__file__).parents[1]


def commands(command=None, name="maskwork"):
    """Each command's arguments in order, and its flags by every spelling."""
    command = command or typer.main.get_command(app)
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    options = [each for each in command.params if each.param_type_name == "option"]
    flags = {flag: _command_parameter(option) for option in options for flag in option.opts + option.secondary_opts}
    found = {name: {"arguments": [_command_parameter(argument) for argument in arguments], "flags": flags}}
    for word, subcommand in getattr(command, "commands", {}).items():
        found |= commands(subcommand, f"{name} {word}")
    return found


def _command_parameter(parameter):
    annotation = parameter.type_descriptor.annotation
    return {
        "required": parameter.required,
        "values": 0 if getattr(parameter, "is_flag", False) else parameter.nargs,
        "choices": [choice.value for choice in annotation] if isinstance(annotation, enum.EnumType) else [],
    }


def configuration_keys():
    """The description of each key in the manual, which another test holds equal to the types.

    An objective's keys are listed as `OBJECTIVE:objective.KEY`.
    """
    found, objective = {}, ""
    for line in (ROOT / "docs" / "configuration.md").read_text().splitlines():
        if heading := re.fullmatch(r"## Objective `(.+)`", line):
            objective = f"{heading[1]}:"
        elif line.startswith("## "):
            objective = ""
        elif row := re.fullmatch(r"\| `(.+?)` \| .+? \| (.*) \|", line):
            found[objective + row[1]] = found.get(objective + row[1], "") + row[2]
    return found


def served_metrics(run):
    """The type and the label names of each metric that the first rank of a live run serves."""
    address = json.loads(Path(run, "prometheus-targets.json").read_text())[0]["targets"][0]
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with without_proxy.open(f"http://{address}/metrics", timeout=30) as response:
        families = text_string_to_metric_families(response.read().decode())
    return {
        family.name: {
            "type": family.type,
            "labels": sorted({label for each in family.samples for label in each.labels}),
        }
        for family in families
    }


def exported_tensors(folder):
    """One hash of the names, shapes and values of the tensors in an exported folder."""
    if Path(folder, "weights.hdf5").exists():
        with h5py.File(Path(folder, "weights.hdf5")) as file:
            names = []
            file.visit(names.append)
            tensors = {name: file[name][()] for name in names if isinstance(file[name], h5py.Dataset)}
    else:
        tensors = load_file(Path(folder, "model.safetensors"))
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.shape}".encode() + tensor.tobytes())
    return digest.hexdigest()
