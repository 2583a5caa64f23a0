"""Users' files: as people save them, a table gives the clean file's arrays or a message that names the cause."""

from pathlib import Path

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from support import cli, cli_json, scores

import jbench as jb

KEY = jax.random.key(0)


def frame(n=60):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"größe": rng.normal(1500, 900, n).round(2), "dose": rng.random(n).round(4)})
    table["city"] = rng.choice(["Zürich", "Malmö", "São Paulo, SP"], n)
    table["day"] = pd.date_range("2024-01-05", periods=n, freq="3D").strftime("%Y-%m-%d")
    table["constant"] = 7
    table["Price"] = (table["größe"] / 900 + 3 * table.dose + rng.normal(0, 0.1, n)).round(3)
    table.loc[[3, 9], "dose"] = np.nan
    return table


def read(content, name="table.csv", target="price", **options):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return jb.data_track(name, target, **options)


def splits(track):
    return jax.tree.map(np.asarray, track.data(KEY))


def text(table=None, **options):
    return (frame() if table is None else table).to_csv(**{"index": False, **options})


def dated(form):
    return frame().assign(day=pd.to_datetime(frame().day).dt.strftime(form))


SAVED = {
    "semicolons and decimal commas": text(sep=";", decimal=","),
    "quoted decimal commas": text(decimal=","),
    "tabs": text(sep="\t"),
    "byte-order mark and Windows line ends": text(lineterminator="\r\n").encode("utf-8-sig"),
    "UTF-16": text(sep="\t").encode("utf-16"),
    "Windows code page": text().encode("cp1252"),
    "title": "Prices, as of March\n\n" + text(),
    "padded title": "Prices;;;;;\n;;;;;\n" + text(sep=";"),
    "empty rows": text().replace("\n", "\n\n,,,,,\n"),
    "total and remark": text() + "Total,31,,,,250\nSource: our own survey\n",
    "totals without a label": text(pd.concat([frame(), frame().sum(numeric_only=True).round(2).to_frame().T])),
    "a cell of two lines": text().replace("São Paulo, SP", "São Paulo,\nSP"),
    "N/A": text(na_rep="N/A"),
    "question marks": text(na_rep="?"),
    "upper case": text().upper(),
    "index column": text(index=True),
    "thousands": text(frame().assign(größe=frame()["größe"].map("{:,.2f}".format))),
    "day first": text(dated("%d.%m.%Y")),
    "month first": text(dated("%m/%d/%y")),
    "month names": text(dated("%d %b %Y")),
}


@pytest.mark.parametrize("form", [*SAVED, "parquet", "xlsx"])
def test_a_saved_form_gives_the_clean_files_arrays(form):
    if form in SAVED:
        track = read(SAVED[form])
    else:
        getattr(
            frame().astype({"dose": object}).fillna("#DIV/0!") if form == "xlsx" else frame(),
            {"xlsx": "to_excel"}.get(form, "to_parquet"),
        )(f"table.{form}", index=False)
        track = jb.data_track(f"table.{form}", "Price")
    jax.tree.map(np.testing.assert_array_equal, splits(track), splits(read(text())))


def with_cell(column, value, row=5):
    table = frame().astype({column: object})
    table.loc[row, column] = value
    return text(table)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (with_cell("dose", "0.3 mg"), "line 7, column 'dose'"),
        (with_cell("dose", "0,3"), "line 7.*decimal mark"),
        (with_cell("dose", "inf"), "line 7.*infinite"),
        (text(frame().assign(dose=frame().dose.map("{} mg".format))), "line 2.*has a unit"),
        (text(frame().assign(Price=["+", "-"] * 30)), "--categories 'Price'"),
        (with_cell("day", "soon"), "line 7.*not a date"),
        (text(frame().assign(day="01/02/2024")), "day first or month first"),
        ("a;price\n" + "1,234;2,345\n" * 30, "--decimal"),
        (text().replace("Malmö", "Malmö,x,y", 1), "cells under a header of 6"),
        (text(frame().drop(columns="city")).replace(",7,", ',7,"', 1), "line 2: a quote"),
        (text().replace("constant", "dose"), "two columns named"),
        (text().replace("Price", "prize"), "nearest: prize"),
        (text(frame(10)), "at least 20"),
        (text(frame().assign(Price=1)), "one value"),
        ("1,2\n3,4\n", "no header"),
        ("a,price\n", "no rows"),
        (b"", "0 bytes"),
        (b"\x00\x01\x02\xff" * 99, "not text|no header"),
        (",".join(["price", *map("c{}".format, range(6000))]) + "\n" + "1," * 6000 + "1\n", "limits are"),
    ],
    ids=lambda value: value if len(value) < 30 else "",
)
def test_an_ambiguous_or_broken_file_names_the_cause(content, message):
    with pytest.raises(jb.JbenchError, match=message):
        read(content)


def test_scaling_is_fitted_on_each_seeds_training_rows():
    track = read(text())
    (x, y), _, (x_test, _) = splits(track)
    assert x.shape == (36, 7) and np.isfinite(x).all()  # Two numbers, an indicator, three cities and the date.
    np.testing.assert_allclose([x[:, 0].mean(), x[:, 0].std(), y.mean(), y.std()], [0, 1, 0, 1], atol=1e-5)
    assert abs(x_test[:, 0].mean()) > 1e-3 and (track.data(jax.random.key(1)).train[1] != y).any()
    assert "regression" in " ".join(track.notes) and "'constant' (constant)" in " ".join(track.notes)


def test_the_task_is_assumed_or_chosen():
    graded = text(frame().assign(Price=np.arange(60) % 3))
    assert read(graded).model.outputs == 3 and read(graded, task="regression").model.outputs == 1
    assert not read(text(), target="city", metric="accuracy").lower_is_better


def test_a_model_needs_a_logit_for_each_class():
    binary = jb.arm()(lambda model: jb.Recipe(jb.models.MLP(1), optax.adam(0.01)))
    with pytest.raises(jb.JbenchError, match=r"1 output.*3 classes"):
        jb.fit(read(text(), target="city", drop="day"), binary, {}, 0)
    np.testing.assert_array_equal(jb.losses.accuracy(np.zeros((2, 1)), np.arange(2)), [1, np.nan])


def test_merged_spellings_draw_a_warning_and_can_be_kept_apart():
    genes = text(frame().assign(Price=["AA", "Aa", "bb", "NA"] * 15))
    assert "AA, Aa" in read(genes).warnings[0] and read(genes, categories=["price"]).model.outputs == 4


def test_ids_and_copies_of_the_target_draw_warnings():
    table = frame().assign(patient_id=np.arange(60) * 7, name=[f"p{i}" for i in range(60)], cents=frame().Price * 100)
    warnings = " ".join(read(text(table)).warnings)
    assert warnings.count("like an ID") == 2 and "'cents' copies the target" in warnings
    assert not read(text(table), drop=["patient id", "name", "cents"]).warnings


def test_groups_times_and_given_splits_never_mix():
    rng = np.random.default_rng(1)
    marks = rng.integers(0, 30, 200)
    table = text(
        pd.DataFrame(
            {
                "mark": marks,
                "x": marks + 0.5,
                "price": rng.random(200),
                "part": np.array(["Train", "val", "TEST"])[marks % 3],
            }
        )
    )
    for options in ({"group": "mark"}, {"time": "mark"}, {"split": "part"}):
        parts = [x[:, -1 if "split" in options else 0].round(4) for x, _ in splits(read(table, **options))]
        assert len(set(np.concatenate(parts))) == sum(len(set(part)) for part in parts) > 20
        if "time" in options:
            assert parts[0].max() < parts[1].min() and parts[1].max() < parts[2].min()


@pytest.mark.parametrize(
    ("shape", "model"), [((5,), "MLP"), ((6, 2), "Recurrent"), ((8, 8), "CNN"), ((3, 8, 8), "CNN")]
)
def test_arrays_with_their_own_splits(shape, model):
    x, y = np.random.default_rng(0).integers(0, 255, (70, *shape), np.uint8), np.arange(70) % 2
    np.savez("arrays.npz", X_train=x[:50], y_train=y[:50], X_test=x[50:], y_test=y[50:])
    track = jb.data_track("arrays.npz")
    fit = jax.eval_shape(lambda key: jb.fit(track, jb.adam, {"lr": 0.01}, key), KEY)
    assert type(track.model).__name__ == model and fit.test.shape == ()
    assert [len(y) for _, y in splits(track)] == [40, 10, 20] and splits(track).test[1].tolist() == y[50:].tolist()


def test_nothing_is_unpickled():
    np.savez("arrays.npz", x=np.array([{}] * 30), y=np.arange(30))
    with pytest.raises(jb.JbenchError, match="plain arrays"):
        jb.data_track("arrays.npz")


def test_a_table_reaches_a_verdict_and_one_edited_cell_is_seen():
    results = []
    for content in (text(), with_cell("Price", 9.0)):
        Path("t.csv").write_text(content, encoding="utf-8")
        results.append(cli_json("run", "optax:sgd", "--data", "t.csv", "--target", "price", "--seeds", 8))
    assert results[1]["bench_report"]["budget"]["runs_reused"] == 0 and scores(results[0]) != scores(results[1])
    assert results[0]["practical_verdict"] and "does not speak for new data" in results[0]["limitations"]
    Path("t.csv").write_text(text(frame().assign(Price=np.random.default_rng(1).random(60))), encoding="utf-8")
    assert (
        "constant predictor"
        in cli("run", "optax:sgd", "--data", "t.csv", "--target", "price", "--seeds", 8, code=3).stderr
    )
