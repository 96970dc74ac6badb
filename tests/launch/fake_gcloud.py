"""Stands in for gcloud. A worker is a folder, in which the launcher's own bash really runs.

$CLOUD/fates has a line for each resource that is created: the exit status of `ring`, and then its state.
"""

import json
import os
import pathlib
import shutil
import subprocess
import sys

cloud = pathlib.Path(os.environ["CLOUD"])
verb, *words = sys.argv[4:]
flags = dict(word.partition("=")[::2] for word in words if word.startswith("--"))
name, worker = cloud / "name", cloud / "worker"
with (cloud / "calls").open("a") as calls:
    print(json.dumps(sys.argv[1:]), file=calls)

if verb == "list":
    print(name.read_text() if name.exists() else "")
elif verb == "create":
    fate, *rest = (cloud / "fates").read_text().splitlines()
    (cloud / "fates").write_text("\n".join(rest))
    (cloud / "fate").write_text(fate)
    worker.mkdir()
    name.write_text(words[0])
elif verb == "describe":
    status, *state = (cloud / "fate").read_text().split()
    print(*state if status == "never" or (worker / "ring/status").exists() else ["ACTIVE"], sep="\t")
elif verb == "delete":
    if (cloud / "undeletable").exists():
        sys.exit(1)
    name.unlink()
    shutil.rmtree(worker)
elif verb == "scp":
    shutil.copy(words[0], worker / words[1].partition(":")[2])
elif verb == "ssh":
    # No installing, and no half hour's wait: a worker only notes that it would have deleted its TPU.
    stand_ins = """
    python3() { mkdir -p .venv/bin; cp "$CLOUD/ring" .venv/bin/; }
    sleep() { test "$1" -gt 100 || command sleep 0.05; }
    gcloud() { echo "$@" >> "$CLOUD/self_deletions"; }
    """
    sys.exit(subprocess.run(["bash", "-c", stand_ins + flags["--command"]], cwd=worker, check=False).returncode)
