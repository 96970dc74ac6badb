"""`ring upgrade`."""

from collections.abc import Sequence

from etils import epath

from ring_jax.commands.editing import erasing, replay
from ring_jax.commands.editing.revision import Revision
from ring_jax.console import never_silent, say
from ring_jax.files.storage import explaining_a_full_disk
from ring_jax.parallel import cluster, hosts
from ring_jax.run import corpora
from ring_jax.run.base_model import stored_base
from ring_jax.run.folder import RunFolder
from ring_jax.run.writing import writing
from ring_jax.settings import Settings
from ring_jax.settings.bindings import read_bindings


@explaining_a_full_disk()
@never_silent()
def upgrade(
    run: epath.PathLike,
    *,
    base: epath.PathLike | None = None,
    gin_files: Sequence[epath.PathLike] = (),
    gin_params: Sequence[str] = (),
) -> list[str]:
    """Gives keys to the corpora that have none, and trains their search and their answers. No expert changes.

    It returns their names. The same call resumes.
    """
    bindings, folder = read_bindings(gin_files, gin_params), RunFolder.at(run)
    cluster.join(Settings.from_dict({"hardware": bindings.changes.get("hardware", {})}).hardware.host_timeout)
    stores = corpora.stores(folder, folder.manifest)
    wanted = [store for store in stores if store.is_untaught(folder.manifest.corpora[store.names[0]])]
    with writing(folder):
        for store in wanted:
            with hosts.together():
                revision = Revision.of(
                    folder, folder.manifest, store.names[0], stored_base(folder, base), bindings.changes
                )
            units = replay.texts(store, [*revision.catalogs.values()], revision.memory)
            taught = erasing.retaught(revision, units, RunFolder(revision.scratch("upgrade")), bindings.text)
            manifest = revision.written(units, {}, retaught=taught)
            hosts.on_primary(lambda manifest=manifest: corpora.commit(folder, manifest))  # type: ignore[misc]
    names = [name for store in wanted for name in store.names]
    say(f"These now have keys: {', '.join(names)}." if names else "There is nothing to upgrade.")
    return names
