"""What makes two runs the same: the model, the data and the training options. Files count by content, not by path."""

from datetime import date
from pathlib import Path
from typing import Any

from shardtune.adapters.base_check import sample_tensors
from shardtune.checkpoints.manifest import MANIFEST, checksum, json_checksum
from shardtune.config.options import DataOptions, ModelOptions, Options, TrainingOptions
from shardtune.config.run_file import FIRST_RELEASE_MEANINGS
from shardtune.data.prepare import Data

Identity = dict[str, Any]

DEFINING = {name for group in (ModelOptions, DataOptions, TrainingOptions) for name in group.model_fields}
# The options that only say where each kind of content is. They may change as long as the content does not.
LOCATIONS = {
    "model": ("model", "revision", "trust_remote_code"),
    "adapter": ("adapter",),
    "dataset": ("dataset", "dataset_dir", "chat_template"),
    "eval_dataset": ("eval_dataset",),
}
WEIGHT_FILES = ("*.safetensors", "pytorch_model*.bin", "adapter_model.bin", MANIFEST, "adapter_config.json")
SAMPLES, SAMPLE_BYTES = 32, 4096


def identify(options: Options, data: Data, began: date, from_first_release: bool = False) -> Identity:
    """Return a run's identity: its defining options, and fingerprints of its model, adapter and tokens."""
    content = {
        "model": _fingerprint(options.model, options.revision),
        "adapter": options.adapter and _fingerprint(options.adapter, None),
        "dataset": data.train.fingerprint,
        "eval_dataset": [examples.fingerprint for examples in data.evals.values()],
    }
    return {
        "options": options.model_dump(mode="json", include=DEFINING),
        "content": content,
        # Apart from `content`, whose samples of whole files miss most tensors, and are all that 0.1.0 stored.
        "tensors": {kind: _tensors_fingerprint(getattr(options, kind)) for kind in ("model", "adapter")},
        "began": began.isoformat(),
        "from_first_release": from_first_release,
    }


def is_from_first_release(identity: Identity) -> bool:
    """Return whether 0.1.0, which stored no such field, began the run."""
    return identity.get("from_first_release", True)


def changed_options(saved: Identity, options: Options) -> bool:
    """Return whether `options` are for another run, whatever their files hold.

    Those still to be settled match any value.
    """
    open_ones = {name for name in ("max_length", "warmup_steps") if getattr(options, name) is None}
    places = {name for names in LOCATIONS.values() for name in names}
    return bool(_changes(saved, options.model_dump(mode="json", include=DEFINING - open_ones - places)))


def differences(saved: Identity, current: Identity) -> list[str]:
    """Return a sentence for each way in which two runs differ. Moving an input is no difference."""
    changed = _changes(saved, current["options"])
    moved = {kind: [changed.pop(name) for name in names if name in changed] for kind, names in LOCATIONS.items()}
    found = list(changed.values())
    # An option such as max_length is the cause of a change in the tokens, which then needs no mention of its own.
    explained = ("dataset", "eval_dataset") if changed.keys() & DataOptions.model_fields.keys() else ()
    tensors = saved.get("tensors") or current["tensors"]
    for kind, fingerprint in current["content"].items():
        if fingerprint != saved["content"][kind] or tensors.get(kind) != current["tensors"].get(kind):
            found += moved[kind] or ([] if kind in explained else [f"the content of {kind} has changed"])
    return found


def _changes(saved: Identity, options: dict[str, Any]) -> dict[str, str]:
    """Return a sentence for each option that differs.

    One that the saved run did not know had the value that says so.
    """
    before = Options().model_dump(mode="json") | FIRST_RELEASE_MEANINGS | saved["options"]
    return {
        name: f"{name} was {before[name]!r:.200} and is now {value!r:.200}"
        for name, value in options.items()
        if value != before[name] and (name, value) != ("precision", "auto")
    }


def _tensors_fingerprint(location: str | None) -> str | None:
    """Return a sample of every tensor in a local folder. A hub repository's commit says as much."""
    if not location or not Path(location).is_dir():
        return None
    paths = [path for pattern in WEIGHT_FILES for path in Path(location).glob(pattern) if path.suffix != ".json"]
    return json_checksum(sample_tensors(sorted(paths)))


def _fingerprint(location: str, revision: str | None) -> str:
    """Return a string that changes with a model's or an adapter's weights.

    A hub repository is known by its commit. A folder is sampled, since it may hold terabytes.
    """
    folder = Path(location)
    if not folder.is_dir():
        return f"{location}@{revision}"
    paths = {path for pattern in ("config.json", *WEIGHT_FILES) for path in folder.glob(pattern)}
    return json_checksum({path.name: _sample(path) for path in paths})


def _sample(path: Path) -> str:
    """Return a checksum of a file's size and of pieces spread evenly over it."""
    size = path.stat().st_size
    pieces = [str(size).encode()]
    with path.open("rb") as file:
        for start in range(0, size, max(size // SAMPLES, SAMPLE_BYTES)):
            file.seek(start)
            pieces.append(file.read(SAMPLE_BYTES))
    return checksum(b"".join(pieces))
