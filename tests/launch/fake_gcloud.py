"""Stands in for gcloud. A worker is a folder in $CLOUD/slice, in which the launcher's own bash really runs.

$CLOUD/fates has a line for each resource that is created: what `ring` does (see fake_ring.py), and then its state.
"""

import json
import os
import pathlib
import shutil
import subprocess
import sys

# No installing, and no half hour's wait: a worker's timer runs out once its slice has gone, and it only notes that.
STAND_INS = """
python3() { mkdir -p .venv/bin; cp "$CLOUD/ring" .venv/bin/; }
sleep() { command sleep 0.05; while test "$1" -gt 100 -a -e ../../on; do command sleep 0.2; done; }
gcloud() { echo "$@" >> "$CLOUD/self_deletions"; }
cat() { command cat "${1/*boot_id/boot}"; }
"""

cloud = pathlib.Path(os.environ["CLOUD"])
verb, *words = sys.argv[4:]
flags = dict(word.partition("=")[::2] for word in words if word.startswith("--"))
name, held = cloud / "name", cloud / "slice"
workers = sorted(held.glob("[0-9]"))
with (cloud / "calls").open("a") as calls:
    print(json.dumps(sys.argv[1:]), file=calls)


def is_up(worker):
    """`away` counts the connections that it has yet to miss."""
    missed = int((worker / "away").read_text() or 1)
    if missed:
        (worker / "away").write_text(str(missed - 1))
    return not missed and not (cloud / "firewall").exists()


def agent_holds_only_other_keys():
    """This is when VerifyKeyInAgent raises, in gcloud's tpu_vm/ssh.py."""
    if "SSH_AUTH_SOCK" not in os.environ:
        return False
    listed = subprocess.run(["ssh-add", "-L"], capture_output=True, text=True, check=False)
    public = pathlib.Path.home() / ".ssh/google_compute_engine.pub"
    return listed.returncode == 0 and not (public.exists() and public.read_text().split()[1] in listed.stdout)


if verb == "list":
    print(name.read_text() if name.exists() else "")
elif verb == "create":
    fate, *rest = (cloud / "fates").read_text().splitlines()
    (cloud / "fates").write_text("\n".join(rest))
    (cloud / "fate").write_text(fate)
    for index in range({"v5litepod-4": 1, "v5p-16": 2}[flags["--accelerator-type"]]):
        (held / str(index)).mkdir(parents=True)
        (held / f"{index}/boot").write_text(os.urandom(8).hex())
        (held / f"{index}/away").write_text("0")
    (held / "on").touch()
    name.write_text(words[0])
elif verb == "describe":
    action, *state = (cloud / "fate").read_text().split()
    state = state if action == "never" or any(held.glob("*/ring/status")) else ["ACTIVE"]
    described = dict(zip(["state", "stateInitiator"], state, strict=False))
    if state == ["FAILED"]:
        described["failedData"] = {"error": {"code": 8, "message": "There is no more capacity in the zone."}}
    print(json.dumps({"state": described}))
elif verb == "delete":
    if (cloud / "undeletable").exists():
        sys.exit(1)
    name.unlink()
    (held / "on").unlink()
    held.rename(cloud / f"deleted-{os.getpid()}")
elif verb == "scp":
    if len(workers) > 1 and agent_holds_only_other_keys():
        sys.exit("SSH Key is not present in the SSH agent.")
    copies = [shutil.copy(words[0], worker / words[1].partition(":")[2]) for worker in filter(is_up, workers)]
    sys.exit(255 if len(copies) < len(workers) else 0)
elif verb == "ssh":
    bash = ["bash", "-c", STAND_INS + flags["--command"]]
    sessions = [subprocess.Popen(bash, cwd=worker, start_new_session=True) for worker in filter(is_up, workers)]
    sys.exit(max([session.wait() for session in sessions] + [255] * (len(workers) - len(sessions))))
