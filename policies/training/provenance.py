"""The training record of a checkpoint: its stages and the fingerprints of its data."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # agents read records, and need none of the dataset readers
    from policies.training.sources import Source

Record = dict[str, Any]


def add_training_stage(previous: Record | None, stage: Record, sources: Sequence[Source]) -> Record:
    """Return `previous` with `stage` appended and the fingerprints of `sources` added."""
    previous = previous or {"scenes": [], "stages": []}
    scenes, trajectories = set(previous["scenes"]), set(previous.get("trajectories", ()))
    for source in sources:
        scenes |= source.frames.read_fingerprints("scenes")
        trajectories |= source.frames.read_fingerprints("trajectories")
    stage = {**stage, "data": [_summarize_source(source) for source in sources]}
    stages = [*previous["stages"], stage]
    return {"scenes": sorted(scenes), "trajectories": sorted(trajectories), "stages": stages}


def add_dagger_stage(
    previous: Record | None, stage: Record, scenes: Sequence[str], robot: str, simulator: str
) -> Record:
    """Return `previous` with a DAgger `stage` appended and the fingerprints `scenes` added."""
    previous = previous or {"scenes": [], "stages": []}
    stage = {**stage, "robot": robot, "simulator": simulator, "data": []}
    fingerprints = sorted({*previous["scenes"], *scenes})
    return {**previous, "scenes": fingerprints, "stages": [*previous["stages"], stage]}


def merge_records(first: Record, second: Record) -> Record:
    """Return the record of a model with weights from two checkpoints; shared stages appear once."""
    keys = ("scenes", "trajectories")
    fingerprints = {key: sorted({*first.get(key, ()), *second.get(key, ())}) for key in keys}
    new_stages = [stage for stage in second["stages"] if stage not in first["stages"]]
    return {**first, **second, **fingerprints, "stages": [*first["stages"], *new_stages]}


def _summarize_source(source: Source) -> Record:
    dataset, metadata = source.dataset, source.frames.metadata
    summary = {
        "name": dataset.name,
        "domain": dataset.domain,
        "weight": source.weight,
        "step_s": dataset.step_s,
        "trajectories": metadata["trajectories"],
        "unreadable": len(metadata["unreadable"]),
        "frames": len(source.frames),
    }
    if dataset.manifest and source.robot:
        names = list(dataset.manifest["settings"]["scenes"])
        summary.update(
            scenes=len(names),
            generated=all(name.startswith("house-") for name in names),
            robot=source.robot.name,
            simulator=dataset.manifest["simulator"],
        )
    return summary


def _list_datasets(training: Record) -> list[Record]:
    return [data for stage in training["stages"] for data in stage["data"]]


def _get_dagger_domains(training: Record) -> set[str]:
    return {stage["domain"] for stage in training["stages"] if "domain" in stage}


def get_domains(training: Record) -> tuple[str, ...]:
    """Return the domains in `training`: houses, hm3d, a recorded dataset's name, or other."""
    domains = {
        data.get("domain") or ("houses" if data["generated"] else "other")
        for data in _list_datasets(training)
    }
    return tuple(sorted(domains | _get_dagger_domains(training)))


def describe_training_data(training: Record) -> str:
    simulated = [data for data in _list_datasets(training) if data.get("simulator")]
    parts = []
    online = [stage for stage in training["stages"] if "robot" in stage]
    if simulated or online:
        generated = all(data["generated"] for data in simulated)
        generated &= _get_dagger_domains(training) <= {"houses"}
        kind = "generated houses" if generated else "scenes"
        robots = ", ".join(sorted({data["robot"] for data in simulated + online}))
        parts.append(f"{len(training['scenes']):,} {kind} ({robots} robot)")
    if names := {data["name"] for data in _list_datasets(training) if not data.get("simulator")}:
        parts.append(f"recordings of {', '.join(sorted(names))}")
    return " and ".join(parts)


def get_fingerprints(training: Record) -> frozenset[str]:
    """Return the fingerprints of the training scenes and recordings, which evaluation excludes."""
    return frozenset([*training["scenes"], *training.get("trajectories", ())])
