"""`compare` on the folders that trainers leave, in the formats of Lightning 2.6, Transformers 5 and Ray 2."""

import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import cli_json, write

LOSS = dict(zip(("adam", "mine"), np.random.default_rng(0).normal([[0.5], [0.45]], 0.01, (2, 6)).round(4), strict=True))
RUNS = [(arm, seed, float(loss)) for arm in LOSS for seed, loss in enumerate(LOSS[arm])]
DIFFS = pytest.approx(LOSS["mine"] - LOSS["adam"], abs=1e-6)


def compared(*flags, code=0, paths=("logs",)):
    return cli_json(
        "compare", *paths, "--baseline", "adam", "--idea", "mine", "--score", "test_loss", *flags, code=code
    )


def events(folder, began, *points):
    pytest.importorskip("tensorboard")
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    Path(folder).mkdir(parents=True, exist_ok=True)
    with open(f"{folder}/events.out.tfevents.{began}.node", "wb") as file:
        for step, tag, value in points:
            event = Event(wall_time=began, step=step, summary={"value": [{"tag": tag, "simple_value": value}]})
            RecordWriter(file).write(event.SerializeToString())


def metrics_csv(folder, loss, hparams=None):
    write(f"{folder}/metrics.csv", f"epoch,step,test_loss,val_loss\n0,3,,9\n1,7,,{loss}\n2,8,{loss},\n")
    if hparams:
        write(f"{folder}/hparams.yaml", hparams)


def lightning_csv(arm, seed, loss):
    metrics_csv(f"logs/{arm}/seed{seed}/lightning_logs/version_0", loss)


def lightning_with_settings(arm, seed, loss):
    hparams = f"opt: {arm}\nseed: {seed}\nact: !!python/name:os.abort ''\nnet:\n  sizes: [1, 2]\n"
    metrics_csv(f"logs/lightning_logs/version_{seed + 6 * (arm == 'mine')}", loss, hparams)


def lightning_with_a_fixed_seed_of_the_data(arm, seed, loss):
    metrics_csv(f"logs/{arm}_seed{seed}/version_0", loss, "data_seed: 42\nopt: adam\n")


def lightning_tested_in_a_new_process(arm, seed, loss):
    fitted = [(0, "hp_metric", -1), (3, "epoch", 0), (3, "val_loss", 2), (7, "epoch", 1), (7, "val_loss", 1)]
    events(f"logs/{arm}/seed{seed}/version_0", 1, *fitted)
    events(f"logs/{arm}/seed{seed}/version_1", 2, (0, "hp_metric", -1), (0, "test_loss", loss), (0, "epoch", 0))


def trainer_state(folder, *losses):
    history = [{"epoch": step / 2, "test_loss": loss, "step": step} for step, loss in enumerate(losses, 1)]
    return write(f"{folder}/trainer_state.json", json.dumps({"log_history": history}, indent=2))


def hugging_face_checkpoints(arm, seed, loss):
    trainer_state(f"logs/{arm}-seed{seed}/checkpoint-10", *[9] * 9, loss)
    trainer_state(f"logs/{arm}-seed{seed}/checkpoint-9", *[9] * 9)


def hugging_face_results(arm, seed, loss):
    trainer_state(f"logs/{arm}/{seed}", 9, 8)
    events(f"logs/{arm}/{seed}/runs/Dec29_06-58-5{seed}_node", 1, (2, "eval/loss", 8))
    write(f"logs/{arm}/{seed}/all_results.json", json.dumps({"epoch": 1.0, "test_loss": loss}, indent=4))


def ray_tune(arm, seed, loss):
    config, folder = {"opt": {"name": arm}, "seed": seed}, f"logs/train_5f{arm[0]}_0000{seed}_2026-01-01_10-00-00"
    fixed = {"done": False, "trial_id": f"5f_{seed}", "config": config}
    results = [{"training_iteration": 1} | fixed, {"training_iteration": 2, "test_loss": loss} | fixed]
    write(f"{folder}/params.json", json.dumps(config, indent=2))
    write(f"{folder}/result.json", "".join(json.dumps(result) + "\n" for result in results))
    write(f"{folder}/progress.csv", "training_iteration,done\n1,False\n2,False\n")  # It has the first result's keys.
    return folder


def keras_history(arm, seed, loss):
    write(f"logs/{arm}_seed{seed}.csv", f"epoch;lr;test_loss\n0;0,1;9\n1;0,01;{loss}\n".replace(".", ","))


def resumed(arm, seed, loss):
    events(f"logs/{arm}/seed{seed}", 1, *((step, "test_loss", 9) for step in range(5)))
    events(f"logs/{arm}/seed{seed}", 2, (3, "test_loss", 8), (6, "test_loss", loss))


@pytest.mark.parametrize(
    "log",
    [
        lightning_csv,
        lightning_with_settings,
        lightning_with_a_fixed_seed_of_the_data,
        lightning_tested_in_a_new_process,
        hugging_face_checkpoints,
        hugging_face_results,
        ray_tune,
        keras_history,
        resumed,
    ],
)
def test_a_trainers_folders_give_each_runs_last_score(log):
    for run in RUNS:
        log(*run)
    result = compared()
    assert result["per_seed_diffs"] == DIFFS and not result["warnings"]


def rerun_in_events(arm, seed, loss):
    events(f"logs/{arm}/seed{seed}", 9, *((step, "test_loss", 0.1) for step in range(9)))
    events(f"logs/{arm}/seed{seed}", 10, (0, "test_loss", 9), (1, "test_loss", loss))


def rerun_in_a_download(arm, seed, loss):
    write(f"logs/run-{arm}_s{seed}-tag-test_loss.csv", f"Wall time,Step,Value\n1,0,9\n2,8,0.1\n3,0,9\n4,1,{loss}\n")


def rerun_as_a_version(arm, seed, loss):
    metrics_csv(f"logs/{arm}/seed{seed}/version_9", 0.1)
    metrics_csv(f"logs/{arm}/seed{seed}/version_10", loss)


def rerun_beside_old_checkpoints(arm, seed, loss):
    os.utime(trainer_state(f"logs/{arm}/seed{seed}/checkpoint-3", 8, 1, 0.1), (0, 0))
    trainer_state(f"logs/{arm}/seed{seed}/checkpoint-2", 9, loss)


def rerun_beside_old_results(arm, seed, loss):
    os.utime(write(f"logs/{arm}/seed{seed}/all_results.json", '{"test_loss": 0.1}'), (0, 0))
    trainer_state(f"logs/{arm}/seed{seed}", 9, loss)


@pytest.mark.parametrize(
    "log",
    [rerun_in_events, rerun_in_a_download, rerun_as_a_version, rerun_beside_old_checkpoints, rerun_beside_old_results],
)
def test_a_rerun_replaces_the_older_run(log):
    for run in RUNS:
        log(*run)
    result = compared()
    assert result["per_seed_diffs"] == DIFFS and "rerun" in result["warnings"][0]


@pytest.mark.parametrize("points", [1, 2])
def test_a_rerun_that_crashed_does_not_inherit_the_old_score(points):
    training = [(step, "train_loss", 1) for step in range(3)]
    for arm, seed, loss in RUNS:
        events(f"logs/{arm}/seed{seed}", 1, *training, (0, "test_loss", loss))
    events("logs/mine/seed4", 2, *training[:points])
    assert "score at seed 4" in compared(code=2)["error"]


@pytest.mark.parametrize("file", ["error.txt", "result.json", None])
def test_a_trial_that_failed_or_diverged_has_no_score(file):
    folder = [ray_tune(*run) for run in RUNS][-1]
    if file:
        with open(f"{folder}/{file}", "a") as log:
            log.write('{"training_iteration": 3, "test_loss": NaN}\n')
    else:
        Path(folder, "result.json").unlink()
    assert "score at seed 5" in compared(code=2)["error"]


def test_versions_are_no_seeds_and_the_advice_works():
    for arm, seed, loss in RUNS:
        log = f"step,lr,node,test_loss\n0,1,10.0.0.1,\n{90 + seed},0.0{seed},10.0.0.1,{loss}"
        write(f"{arm}/lightning_logs/version_{seed}/metrics.csv", log)
    paths = ("adam/lightning_logs", "mine/lightning_logs")
    assert "--unpaired" in compared(paths=paths, code=2)["error"]
    assert compared("--unpaired", paths=paths)["idea_mean"] == pytest.approx(LOSS["mine"].mean())


@pytest.mark.parametrize("saved", ["null", "42"])
def test_one_seed_in_all_settings_joins_no_versions(saved):
    for arm, seed, loss in RUNS:
        metrics_csv(f"logs/{arm}/version_{seed}", loss, f"seed: {saved}\n")
    result = compared("--unpaired")
    assert result["idea_mean"] == pytest.approx(LOSS["mine"].mean())
    assert ("the same 'hparams.seed'" in str(result["serious_warnings"])) == (saved == "42")


def test_versions_with_other_settings_are_other_runs():
    for arm, seed, loss in RUNS:
        for version, lr in enumerate((0.1, 0.2)):
            metrics_csv(f"logs/{arm}/seed{seed}/version_{version}", loss + version, f"lr: {lr}\n")
    assert "differ in lr" in compared(code=2)["error"]
    assert compared("--select-by", "val_loss")["per_seed_diffs"] == DIFFS


def test_a_seed_may_still_choose_its_best_epoch():
    for arm, seed, loss in RUNS:
        epochs = pd.DataFrame({"epoch": [0, 1, 2], "val_loss": [3, 1, 2], "test_loss": [9, loss, 8]})
        write(f"logs/{arm}/seed{seed}/metrics.csv", epochs.to_csv(index=False))
    assert compared("--select-by", "val_loss")["per_seed_diffs"] == DIFFS


def test_a_longer_run_shows_though_its_score_has_no_step():
    for arm, seed, loss in RUNS:
        events(f"logs/{arm}/seed{seed}", 1, (400 if arm == "mine" else 100, "train", 1), (0, "test_loss", loss))
    assert "400 for mine and 100 for adam" in compared()["voiding_warnings"][0]


def test_what_cannot_be_read_is_named():
    write("logs/notes.txt", "nothing")
    assert "Ray Tune" in compared(code=2)["error"]
    for version in range(4):
        metrics_csv(f"logs/version_{version}", 1, "lr: 1")
    assert "'version_0'. An arm is" in compared(code=2)["error"]
    write("logs/version_1/hparams.yaml", "lr: [1")
    assert "version_1/hparams.yaml cannot be read" in compared(code=2)["error"]


def test_a_run_that_left_only_its_folder_is_not_dropped():
    for run in RUNS[:-1]:
        hugging_face_checkpoints(*run)
    Path("logs/mine-seed5").mkdir()
    assert "score at seed 5" in compared("--unpaired", code=2)["error"]
