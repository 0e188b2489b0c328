"""Power cuts: record one run and the writers beside it, then put the files back as a cut could have left them."""

from tests.support import app
from tests.torture import recording
from tests.torture.disk import SURVIVORS, Disk
from tests.torture.faults import COMMANDS, WORKS, fault
from tests.torture.forks import HarnessError

END = "the end"
"""For a round's `at`: just after maintd has said that it is done."""
SHRUNK = "the file shrank"


@fault((*WORKS, *COMMANDS), needs="strace", at_start=True)
def power_cut(play):
    """Each cut is judged as it left the files. The round goes on from the last."""
    rng = play.scene.rng
    if (play.round.work, play.round.at) == ("restore", SHRUNK):  # the backup may be as large as the store
        app.script(play.scene.store.path, "CREATE TABLE padding AS SELECT zeroblob(500000); DROP TABLE padding")
    disk, ledgers, calls, outcome = _record(play)
    steps = {moment: call.data.decode() for moment, call in enumerate(calls) if call.path.suffix == ".steps"}
    first, end = min(steps), next(moment for moment, call in enumerate(calls) if call.path.suffix == ".result")
    shrinking = [
        at for at in range(first, end) if (calls[at].kind, calls[at].path) == ("truncate", play.scene.store.path)
    ]
    steps |= {at + 1: SHRUNK for at in shrinking} | {end: END}
    # Most calls are writes, but most that can go wrong lies beside the others.
    turns = [moment for moment in range(first, end) if calls[moment].kind != "write"]
    for number in range(play.round.cuts):
        if number:
            play.judge_aftermath()
        if play.problems:
            break
        if play.round.at:
            moment = min(moment for moment, step in steps.items() if step == play.round.at)
        else:
            beside = [turn + rng.randint(0, 1) for turn in rng.sample(turns, 4)]
            moment = rng.choice([end, rng.randrange(first, end), *beside])
        survivors = play.round.survivors or rng.choice(list(SURVIVORS))
        disk.cut(moment, survivors, rng)
        for ledger in ledgers:
            ledger.write_bytes(b"".join(call.data for call in calls[:moment] if call.path == ledger))
        step, call = steps[max(at for at in steps if at <= moment)], calls[moment]
        play.met = f"{step}, before call {moment} ({call.kind} of {call.path.name}), keeping {survivors}"
        play.outcome = outcome if moment == end else None
        play.cuts += 1
    return play.outcome


def _on_disk(scene, path):
    """Nothing reads what an earlier run left in its work folder, so only that folder's name is followed."""
    in_folders = path.is_relative_to(scene.store.path.parent) or path.is_relative_to(scene.store.state)
    return in_folders and ".maintd-work/" not in str(path)


def _record(play):
    scene = play.scene
    live = scene.stop_writers(kill=True)
    disk = Disk(scene.folder, [scene.store.path.parent.name, scene.store.state.name])
    with scene.recorded() as children:
        # A writer's own syncs can hide that one of maintd's is missing.
        scene.start_writers(live if play.round.seed % 3 else 0)
        scene.let_write()
        run = play.start()
        outcome = run.result()
        scene.stop_writers(kill=False)
    result = run.stem.with_suffix(".result")

    def wanted(path):
        noted = path.parent == scene.folder and path.suffix in (".ledger", ".steps")
        return noted or path == result or _on_disk(scene, path)

    calls = [call for child in children for call in recording.take(scene.theatre.recordings, child.pid, wanted)]
    calls = [call for call in calls if call.kind == "write" or _on_disk(scene, call.path)]
    calls.sort(key=lambda call: call.time_ns)
    for moment, call in enumerate(calls):
        if _on_disk(scene, call.path):
            disk.follow(moment, call)
    if missed := disk.differences(wanted):
        raise HarnessError(f"the recording does not account for {missed}")
    return disk, {call.path for call in calls if call.path.suffix == ".ledger"}, calls, outcome
