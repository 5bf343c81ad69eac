"""Ensemble files: the arrays of `Contents` as tensors, and the rest as JSON. `docs/files.md` gives the format."""

import os
from dataclasses import asdict
from typing import Any

import numpy as np

from openmmfalcon.contents import Contents, Source
from openmmfalcon.errors import FalconError
from openmmfalcon.inference.copies import Parent
from openmmfalcon.inference.diagnostics import ModelDiagnostics
from openmmfalcon.inference.weights import Draws
from openmmfalcon.io.container import Container
from openmmfalcon.io.openmm_objects import topology_from_json, topology_to_json
from openmmfalcon.provenance import Provenance

_CONTAINER = Container("ensemble", 1, "Ensemble.save", "sample and save a new ensemble")
_UNITS = {"positions": "nm", "energies": "kJ/mol", "temperature": "K"}


def write_ensemble(path: str | os.PathLike[str], contents: Contents) -> None:
    arrays = {name: array for name, array in vars(contents.draws).items() if array is not None}
    if source := contents.source:
        arrays |= {"source_log_weights": source.log_weights, "source_signs": source.signs}
    metadata = {
        "units": _UNITS,
        "temperature": contents.temperature,
        "topology": topology_to_json(contents.topology),
        "origin": contents.origin,
        "streams": sorted(contents.streams),
        "model": asdict(contents.model),
        "provenance": contents.provenance and contents.provenance.to_json(),
        "parent": contents.parent and asdict(contents.parent),
        "source": source and {"origin": source.origin, "temperature": source.temperature},
    }
    _CONTAINER.write(path, arrays, metadata)


def read_ensemble(path: str | os.PathLike[str]) -> Contents:
    try:
        return _contents(*_CONTAINER.read(path))
    except (LookupError, TypeError, ValueError) as error:
        raise FalconError(
            f"The ensemble file {path} is not as Ensemble.save writes it ({error!r}). Save the ensemble again."
        ) from error


def _contents(arrays: dict[str, np.ndarray], fields: dict[str, Any]) -> Contents:
    source = fields["source"] and Source(
        **fields["source"], log_weights=arrays.pop("source_log_weights"), signs=arrays.pop("source_signs")
    )
    return Contents(
        draws=Draws(**arrays),
        temperature=fields["temperature"],
        topology=topology_from_json(fields["topology"]),
        origin=fields["origin"],
        streams=frozenset(fields["streams"]),
        model=ModelDiagnostics(**fields["model"]),
        provenance=fields["provenance"] and Provenance.from_json(fields["provenance"]),
        parent=fields["parent"] and Parent(**fields["parent"]),
        source=source,
    )
