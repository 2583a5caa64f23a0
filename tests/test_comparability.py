"""`compare` says so where the arms' runs differ in more than the idea."""

import numpy as np
import pandas as pd
import pytest
from support import cli_json

from jbench.data.run_names import read_name

RNG = np.random.default_rng(0)
RUNS = pd.DataFrame(
    {"method": arm, "seed": seed, "test_loss": round(RNG.normal(level, 0.005), 5)}
    for arm, level in (("adam", 0.5), ("mine", 0.45))
    for seed in range(8)
)
MINE = RUNS.method == "mine"
SWEEP = pd.concat([RUNS.assign(lr=lr, test_loss=RUNS.test_loss + lr) for lr in (0.01, 0.1, 0.2)], ignore_index=True)
SWEEP["val_loss"] = SWEEP.test_loss + 0.01
SELECT = ("--select-by", "val_loss")


def compared(table, *flags, code=0, arms=("adam", "mine")):
    table.to_csv("runs.csv", index=False)
    arms = ("--baseline", arms[0], "--idea", arms[1])
    return cli_json("compare", "runs.csv", *arms, "--score", "test_loss", *flags, code=code)


def by_arm(adam, mine):
    return np.where(MINE, mine, adam)


def named(pattern, numbers=range(8)):
    names = [pattern.format(arm=arm, n=numbers[seed]) for arm, seed in zip(RUNS.method, RUNS.seed, strict=True)]
    return RUNS[["test_loss"]].assign(Name=names)


@pytest.mark.parametrize(
    ("column", "fine", "lost"),
    [
        ("status", "keep", "crash"),
        ("Job State", "COMPLETED", "TIMEOUT"),
        ("exit_code", 0, 137),
        ("ExitCode", "0:0", "0:9"),
        ("finished", True, False),
        ("is_diverged", 0, 1),
    ],
)
def test_a_run_that_did_not_finish_has_no_score(column, fine, lost):
    table = RUNS.assign(**{column: [fine] * 15 + [lost]}, test_loss=[*RUNS.test_loss[:-1], 0.0])
    assert "no finished run" in compared(table, code=2)["error"]
    worst = compared(table, "--diverged", "worst")
    assert worst["per_seed_diffs"][7] == pytest.approx(RUNS.test_loss.max() - RUNS.test_loss[7])


@pytest.mark.parametrize("infinite", ["1.7976931348623157e+308", "-1.79769E+308", "3.4028235e38", "Infinity"])
def test_a_stand_in_for_infinity_is_a_diverged_run(infinite):
    results = [
        compared(RUNS.assign(test_loss=[*RUNS.test_loss[:-1], cell]), "--diverged", "worst") for cell in ("", infinite)
    ]
    assert results[0]["per_seed_diffs"] == results[1]["per_seed_diffs"]


@pytest.mark.parametrize(
    ("table", "flags", "weight", "words"),
    [
        (
            RUNS.assign(test_loss=[*RUNS.test_loss[:-3], 0, 0, 0]),
            (),
            "voiding",
            "placeholder of a crashed run: line 15",
        ),
        (SWEEP.assign(val_loss=[*SWEEP.val_loss[:-1], -1]), SELECT, "voiding", "validation score -1"),
        (RUNS.assign(epochs=by_arm(10, 40)), (), "voiding", "epochs is 40 for mine and 10 for adam"),
        (SWEEP.assign(_step=np.tile(by_arm(500, 999), 3)), SELECT, "voiding", "step is 999 for mine"),
        (RUNS.assign(**{"cfg.train.epochs": by_arm(1, 4)}), (), "voiding", "is 4 for mine"),
        (RUNS.assign(num_env_steps_sampled_lifetime=by_arm(1, 4)), (), "voiding", "is 4 for mine"),
        (RUNS.assign(total_timesteps=by_arm("1M", "4M")), (), "serious", "equally long"),
        (RUNS.assign(dataset_config_name=by_arm("a", "b")), (), "voiding", "different tasks"),
        (SWEEP.assign(lr=SWEEP.lr.mask(SWEEP.index < 8, 0.3)), SELECT, "serious", "mine chose lr = 0.01"),
        (RUNS.assign(epochs=by_arm(10, 40), eval_batch_size=by_arm(64, 16)), (), "voiding", "equally long"),
        (
            named("A__{arm}__{n}__1700000000").replace("A__mine", "B__mine", regex=True),
            (),
            "voiding",
            "different tasks",
        ),
        (RUNS.assign(epochs=by_arm(40, 10)), (), "serious", "equally long"),
        (RUNS.assign(steps=by_arm(10, 40), batch_size=by_arm(64, 16)), (), "serious", "equally long"),
        (RUNS.assign(epoch=by_arm(10, 40) + RUNS.seed), (), "serious", "on average"),
        (RUNS.assign(dataset=by_arm("cifar100", "cifar10")), (), "voiding", "different tasks"),
        (RUNS.assign(env_id=list("abcdefghijklmnop")), ("--unpaired",), "voiding", "different tasks"),
        (SWEEP[8:], SELECT, "voiding", "adam lacks finished runs at the setting lr = 0.01"),
        (SWEEP[:-8], SELECT, "serious", "mine lacks finished runs at the setting lr = 0.2"),
        (SWEEP[1:], SELECT, "serious", "adam lacks finished runs at the setting lr = 0.01"),
        (SWEEP[8:], (*SELECT, "--unpaired"), "voiding", "adam lacks"),
        (SWEEP.assign(State=["killed"] * 8 + ["finished"] * 40), SELECT, "voiding", "adam lacks"),
        (named("{arm}-epochs10-seed{n}").replace("mine-epochs1", "mine-epochs4", regex=True), (), "voiding", "long"),
        (named("{arm}_{n}", 2 ** np.arange(8)), (), "serious", "may be a setting"),
        (RUNS.assign(model=by_arm("small", "large")), (), "", "model ('small' for adam, 'large' for mine)"),
        (SWEEP.assign(lr=SWEEP.lr * np.tile(by_arm(1, 7), 3)), SELECT, "", "also differ in lr"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_another_difference_is_named_with_its_weight(table, flags, weight, words):
    result = compared(table, *flags)
    found = [words in " ".join(result[key]) for key in ("warnings", "serious_warnings", "voiding_warnings")]
    assert found == [True, weight != "", weight == "voiding"]


@pytest.mark.parametrize(
    ("table", "flags"),
    [
        (RUNS.assign(epochs=10, dataset="a", group=by_arm("adam runs", "mine runs"), exit_code=0), ()),
        (RUNS.assign(status=by_arm("keep", "discard"), **{"params.out": [f"out/{i}" for i in range(16)]}), ()),
        (SWEEP.assign(training_iteration=np.where(SWEEP.lr == 0.01, 81, 1 + np.tile(MINE, 3) * 8)), SELECT),
        (SWEEP.assign(state=["COMPLETE"] * 47 + ["PRUNED"]), SELECT),
        (RUNS.assign(test_loss=np.random.default_rng(1).permutation(16) / 100), ()),
        (named("{arm}_{n}").assign(State="finished", note=""), ()),
        (named("CartPole-v1__{arm}__{n}__170000000{n}"), ()),
    ],
    ids=["aliases", "labels", "a search stops poor runs", "pruned", "a true zero", "bare seeds", "CleanRL"],
)
def test_comparable_runs_draw_no_warning(table, flags):
    assert compared(table, *flags)["warnings"] == []


@pytest.mark.parametrize(
    ("table", "arms"),
    [
        (named("{arm}_rank_{n}"), ("adam_rank", "mine_rank")),
        (named("{arm}-epoch-{n}"), ("adam-epoch", "mine-epoch")),
        (named("{arm}_{n}").assign(experts=RUNS.seed), ("adam", "mine")),
    ],
)
def test_a_setting_at_the_end_of_a_name_is_no_seed_until_the_user_says_so(table, arms):
    assert "is the setting" in compared(table, arms=arms, code=2)["error"]
    assert compared(table.assign(seed=RUNS.seed), arms=arms)["practical_verdict"] == "helps"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("vit-s16-seed3", ("vit", "3", {"s": "16"})),
        ("vit_rank_8", ("vit", None, {"rank": "8"})),
        ("vit_lr=1e-3,beta2=0.99/seed3/lightning_logs/version_7", ("vit", "3", {"lr": "1e-3", "beta2": "0.99"})),
        ("vit/version_7", ("vit", None, {})),
        ("vit/4/checkpoint-500", ("vit", "4", {})),
        ("vit-big-seed3", ("vit-big", "3", {})),
    ],
)
def test_a_name_has_an_arm_a_seed_and_settings(name, expected):
    assert read_name(name, {"vit"}) == expected


def test_a_seed_does_not_choose_its_easiest_fold_and_the_advice_works():
    table = SWEEP.rename(columns={"lr": "fold"})
    assert "--by 'fold'" in compared(table, *SELECT, code=2)["error"]
    assert len(compared(table, *SELECT, "--by", "fold")["results"]) == 3


WIDE = RUNS.pivot(index="seed", columns="method", values="test_loss").reset_index(drop=True)
UNSEEDED = RUNS.drop(columns="seed")


@pytest.mark.parametrize(
    ("table", "advice", "flags"),
    [
        (UNSEEDED.assign(init=RUNS.seed), "--seed-column", ("--seed-column", "init")),
        (UNSEEDED.assign(State="finished", _step=90 + RUNS.seed), "--unpaired", ("--unpaired",)),
        (UNSEEDED.assign(trial_id=range(16), training_iteration=90 + RUNS.seed), "--unpaired", ("--unpaired",)),
        (RUNS[1:], "--unpaired", ("--unpaired",)),
        (RUNS.assign(data_seed=7 - RUNS.seed), "--seed-column", ("--seed-column", "seed")),
        (WIDE.assign(run_id=range(8), warmup=range(8)), "--seed-column 'run_id'", ("--seed-column", "run_id")),
        (SWEEP, "--select-by", SELECT),
        (pd.concat([RUNS.assign(env="a"), RUNS.assign(env="b")]), "--by", ("--by", "env")),
        (UNSEEDED.assign(status=["ok"] * 15 + ["crash"]), "--unpaired", ("--unpaired", "--diverged", "worst")),
    ],
)
def test_the_flag_that_a_refusal_advises_gives_a_result(table, advice, flags):
    assert advice in compared(table, code=2)["error"]
    assert compared(table, *flags)["results"][0]["comparison"]["baseline_mean"] == pytest.approx(0.5, abs=0.02)


def test_the_advice_for_logs_in_one_table_works():
    logs = pd.concat([RUNS.assign(step=1, val_loss=1.0, test_loss=np.nan), RUNS.assign(step=2)])
    assert "one row with its last values" in compared(logs, *SELECT, code=2)["error"]
    assert compared(logs.groupby(["method", "seed"]).last().reset_index(), *SELECT)["practical_verdict"] == "helps"


@pytest.mark.parametrize(("crashes", "is_void"), [(1, False), (4, True)])
def test_a_verdict_that_needs_the_baselines_crashes_is_void(crashes, is_void):
    table = RUNS.assign(state=["crashed"] * crashes + ["finished"] * (16 - crashes))
    assert ("rests on the crashes of adam" in str(compared(table, "--diverged", "worst"))) == is_void
