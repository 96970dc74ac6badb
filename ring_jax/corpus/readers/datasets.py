"""TFDS datasets and SeqIO Tasks and Mixtures as rows. Their libraries bring TensorFlow, so they load only when used."""

import dataclasses
import hashlib
import importlib
import re
from collections.abc import Iterator
from types import ModuleType
from typing import Any, Self

import numpy as np

from ring_jax.errors import RingError, require

_NAME = re.compile(r"(tfds|seqio):(?://)?([^?]*)\??(.*)", re.S)
_OPTIONS = {"tfds": ("split", "data_dir"), "seqio": ("split", "module", "data_dir")}


@dataclasses.dataclass(frozen=True)
class Dataset:
    library: str
    name: str
    split: str = "train"
    data_dir: str | None = None
    module: str | None = None
    """What to import for the Task to be registered."""

    @classmethod
    def parse(cls, path: object) -> Self | None:
        """From `tfds:NAME?split=SPLIT` or `seqio:NAME?module=MODULE`. Anything else is a path, and gives None."""
        if not (match := _NAME.fullmatch(str(path))):
            return None
        library, name, query = match.groups()
        # A split such as "train[:5%]+test" is taken as it is typed.
        options = {key: value for key, _, value in (option.partition("=") for option in query.split("&") if option)}
        require(
            name and all(key in _OPTIONS[library] and value for key, value in options.items()),
            f"Cannot read {path}. Write {library}:NAME, and after a ? any of {'=...&'.join(_OPTIONS[library])}=...",
        )
        return cls(library, name, **options)

    def rows(self, inputs: str | None, targets: str) -> Iterator[dict[str, Any]]:
        """Every example once, in a fixed order. A Task's `inputs` and `targets` are given these field names."""
        tfds = import_extra("tensorflow_datasets")
        tfds.core.utils.gcs_utils._is_gcs_disabled = True  # It would look for the dataset in Google's bucket.
        import_extra("tensorflow").config.set_visible_devices([], "GPU")  # They are JAX's.
        try:
            yield from self._tfds_rows(tfds) if self.library == "tfds" else self._seqio_rows(inputs, targets)
        except RingError:
            raise
        except Exception as error:  # Both libraries, and users' own Tasks, raise errors of many kinds.
            cause = str(error).strip().partition("\n")[0][:300]
            raise RingError(f"Cannot read {self.library}:{self.name}, split {self.split}: {cause}") from error

    def checksum(self) -> str:
        digest = hashlib.sha256()
        for row in self.rows("inputs", "targets"):
            digest.update(repr(_plain(row)).encode())
        return digest.hexdigest()

    def _tfds_rows(self, tfds: ModuleType) -> Iterator[dict[str, Any]]:
        builder = tfds.builder(self.name, data_dir=self.data_dir)
        if not builder.is_prepared():
            builder.download_and_prepare()
        if builder.info.file_format == tfds.core.FileFormat.ARRAY_RECORD:
            yield from builder.as_data_source(self.split)
        else:
            yield from tfds.as_numpy(builder.as_dataset(self.split, shuffle_files=False))

    def _seqio_rows(self, inputs: str | None, targets: str) -> Iterator[dict[str, Any]]:
        seqio = import_extra("seqio")
        if self.module:
            importlib.import_module(self.module)
        if self.data_dir:
            seqio.set_tfds_data_dir_override(self.data_dir)
        require(
            self.name in (*seqio.TaskRegistry.names(), *seqio.MixtureRegistry.names()),
            f"No SeqIO Task or Mixture is named {self.name!r}. Add ?module=MODULE, the module that registers it.",
        )
        # A Mixture's rates say how often to sample, which has no meaning for a set of documents or questions.
        tasks = [task for task in seqio.get_subtasks(seqio.get_mixture_or_task(self.name)) if self.split in task.splits]
        require(tasks, f"seqio:{self.name} has no split {self.split!r}. Name another with ?split=SPLIT.")
        for task in sorted(tasks, key=lambda task: task.name):
            for example in task.get_dataset(None, self.split, shuffle=False).as_numpy_iterator():
                row = {name: value for name, value in example.items() if not name.endswith("_pretokenized")}
                for name in task.output_features.keys() & row.keys():
                    text = example.get(f"{name}_pretokenized")
                    row[name] = (
                        task.output_features[name].vocabulary.decode(row[name].tolist()) if text is None else text
                    )
                renamed = {inputs: row.get("inputs"), targets: row.get("targets")}
                yield {name: value for name, value in renamed.items() if name and value is not None} | row


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return sorted((name, _plain(item)) for name, item in value.items())
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def import_extra(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise RingError(f"TFDS and SeqIO need an extra ({error}). Install it with: pip install '.[seqio]'") from None
