"""TensorBoard event files, in a folder or a bucket."""

import contextlib
import io
import time
import uuid
from collections.abc import Iterator

from etils import epath
from google.protobuf.message import DecodeError
from tensorboard.compat.proto import event_pb2, summary_pb2
from tensorboard.summary.writer.record_writer import RecordWriter

from ring_jax.files.storage import LiteralPath, is_remote


class EventWriter:
    """TensorBoard's own writer appends, which a bucket cannot do. There, each flush is a new file."""

    def __init__(self, folder: epath.Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._file = folder, _new_file(folder)
        self._seconds = 120 if is_remote(folder) else 5
        self._flushed = time.monotonic()
        self._buffer = io.BytesIO()

    def add(self, step: int, summary: summary_pb2.Summary) -> None:
        event = event_pb2.Event(wall_time=time.time(), step=step, summary=summary)
        RecordWriter(self._buffer).write(event.SerializeToString())
        if time.monotonic() - self._flushed > self._seconds:
            self.flush()

    def flush(self) -> None:
        """A write that fails is not repeated, since it may have left a record cut short."""
        records, self._buffer, self._flushed = self._buffer.getvalue(), io.BytesIO(), time.monotonic()
        if records:
            with _new_file(self._folder).open("wb") if is_remote(self._folder) else self._file.open("ab") as file:
                file.write(records)  # type: ignore[arg-type]


def _events(file: epath.Path) -> Iterator[event_pb2.Event]:
    records = io.BytesIO(file.read_bytes())
    with contextlib.suppress(DecodeError):  # A kill can cut the last record short.
        # Each record is its length, a checksum of that, its data, and a checksum of those.
        while header := records.read(12):
            yield event_pb2.Event.FromString(records.read(int.from_bytes(header[:8], "little") + 4)[:-4])


def _files(logs: epath.Path) -> list[epath.Path]:
    return sorted(LiteralPath(logs).glob("*/events.out.tfevents.*"))


def seconds_trained(logs: epath.Path) -> float | None:
    """The time of every logged step of every stage, compiling included. A step that was repeated counts once."""
    seconds = {}
    for file in _files(logs):
        for event in _events(file):
            values = {value.tag: value.simple_value for value in event.summary.value}
            if values.get("tokens_per_second"):
                seconds[file.parent.name, event.step] = values["tokens"] / values["tokens_per_second"]
    return sum(seconds.values()) if seconds else None


def copy_scalars(logs: epath.Path, target: epath.Path) -> None:
    """The curves, without the rollouts, which quote the corpus."""
    for file in _files(logs):
        writer = RecordWriter(buffer := io.BytesIO())
        for event in _events(file):
            numbers = summary_pb2.Summary(value=[one for one in event.summary.value if one.HasField("simple_value")])
            writer.write(
                event_pb2.Event(wall_time=event.wall_time, step=event.step, summary=numbers).SerializeToString()
            )
        (target / file.parent.name).mkdir(parents=True, exist_ok=True)
        (target / file.parent.name / file.name).write_bytes(buffer.getvalue())


def _new_file(folder: epath.Path) -> epath.Path:
    """TensorBoard reads the files in the order of their names."""
    return folder / f"events.out.tfevents.{time.time():.6f}.{uuid.uuid4().hex[:8]}"
