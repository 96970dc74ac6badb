import subprocess
import sys
import time

from ring_jax.corpus.records import Unit
from ring_jax.corpus.store import forgotten
from ring_jax.corpus.store.forgotten import Sieve

A, B, C, FOOTER = (
    Unit("Pay", f"Passage {name} is long enough that no other text has it by chance.") for name in "ABCF"
)
RECORD = forgotten.record_of("pay.md", [A, B, C, FOOTER], elsewhere=[FOOTER])


def test_a_forgotten_document_is_known_by_its_id_its_text_or_most_of_its_passages():
    new, sieve = Unit("", "Something new."), Sieve([RECORD])
    recut = [Unit("Other", f"{A.content} {B.content}"), Unit("Other", f"{C.content}\n{FOOTER.content}")]
    assert sieve.passes("pay.md", [new]) == [False]
    assert sieve.passes("recut.md", recut) == [False, False]
    assert sieve.passes("edited.md", [A, B, new]) == [False, False, False]
    assert sieve.passes("merged.md", [new, A, FOOTER]) == [True, False, True]
    assert sieve.passes("other.md", [new, FOOTER]) == [True, True]
    assert [*sieve.skipped] == ["pay.md", "recut.md", "edited.md", "merged.md"]


def test_a_copy_is_found_however_it_is_cut_but_not_in_a_few_common_words():
    across, short = Unit("Other", f"{A.content[20:]} {B.content[:30]}"), Unit("", "by chance.")
    assert forgotten.copies([[A, B]], [across, short, C, Unit("Other", A.content)]) == [
        across,
        Unit("Other", A.content),
    ]


def test_a_scratch_folder_does_not_outlast_a_kill(tmp_path):
    code = """if True:
        import os, pathlib
        from ring_jax.files.scratch import scratch_folder
        with scratch_folder() as folder:
            print(pathlib.Path(folder, "corpus").write_text("secret"), flush=True)
            os.killpg(0, 9)
    """
    given = {"env": {"TMPDIR": str(tmp_path), "PATH": "/usr/bin:/bin"}, "start_new_session": True}
    killed = subprocess.run([sys.executable, "-c", code], capture_output=True, **given)
    assert (killed.returncode, killed.stdout) == (-9, b"6\n")
    for _ in range(100):
        if not [*tmp_path.iterdir()]:
            break
        time.sleep(0.1)
    assert not [*tmp_path.iterdir()]
