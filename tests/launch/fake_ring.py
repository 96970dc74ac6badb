"""Stands in for `ring` on a worker of fake_gcloud.py.

A fate such as "hangs,reboots/0,0" has an action for each worker, for each time that the job starts on the slice.
"""

import fcntl
import json
import os
import pathlib
import shutil
import signal
import sys
import time

cloud, worker = pathlib.Path(os.environ["CLOUD"]), pathlib.Path.cwd().parent
with (cloud / "ran").open("a") as ran:
    print(json.dumps(sys.argv[1:]), file=ran)
print("a line of the log", flush=True)

chips = (worker / "chips").open("a")
fcntl.flock(chips, fcntl.LOCK_EX | fcntl.LOCK_NB)
starts = (cloud / "fate").read_text().split()[0].split("/")
action = starts[min(chips.tell(), len(starts) - 1)].split(",")[int(worker.name)]
print(end=".", file=chips, flush=True)

if action.isdigit():
    sys.exit(int(action))
while action == "hangs" and os.path.exists("../../on"):
    time.sleep(0.1)
if action != "hangs":
    time.sleep(0.5)  # The other worker's failure comes first.
    if action != "killed":
        (worker / "away").write_text("100000" if action == "vanishes" else "3")
        (worker / "boot").write_text(os.urandom(8).hex())
    if action == "replaced":
        shutil.rmtree(worker / "ring")
        (worker / "ring.tar").unlink()
    os.killpg(0, signal.SIGKILL)  # The job's own group: its connection began a new session.
