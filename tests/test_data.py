"""Users' files: as people save them, a table gives the clean file's arrays or a message that names the cause."""

import dataclasses
import gzip
from pathlib import Path

import jax
import numpy as np
import openpyxl
import optax
import pandas as pd
import pytest
from scipy.stats import zscore
from support import cli, cli_json, scores

import jbench as jb
from jbench.data.notation import read_numbers
from jbench.data.tables import read_table
from jbench.spec.track import rows

pytestmark = pytest.mark.usefixtures("blank_figures")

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
    return jax.tree.map(np.asarray, jax.jit(track.data)(KEY))


def assert_read_alike(first, second):
    """The stored rows decide all that is trained, and comparing them compiles nothing."""
    for name in ("x", "y", "one_hot"):
        np.testing.assert_array_equal(getattr(first.data, name), getattr(second.data, name))


def said(track):
    return " ".join((*track.notes, *track.warnings))


def text(table=None, **options):
    return (frame() if table is None else table).to_csv(**{"index": False, **options})


def dated(form):
    return frame().assign(day=pd.to_datetime(frame().day).dt.strftime(form))


def as_r_writes(separator, **options):
    written = frame().set_axis(map(str, range(61, 1, -1)))
    lines = written.to_csv(sep=separator, index_label=False, quoting=2, na_rep="NA", **options)
    return lines.replace('"NA"', "NA")


SAVED = {
    "R's write.table": as_r_writes(" "),
    "R's write.table with tabs": as_r_writes("\t"),
    "R's write.table with commas": as_r_writes(","),
    "JSON lines": frame().to_json(orient="records", lines=True),
    "a JSON list": frame().to_json(orient="records"),
    "a cell whose lines have as many commas as a row": text().replace("São Paulo, SP", "a,b,c,d\nb,c,d,e,f,g"),
    "the index of stacked tables": text(frame().set_axis([*range(30), *range(30)]), index=True),
    "an index saved twice": text(frame().reset_index(names="Unnamed: 0").set_axis(np.arange(60) % 4), index=True),
    "an index of two levels": text(frame().set_index([np.arange(60) // 6, np.arange(60) % 6]), index=True),
    "an index that was reset": text(frame().set_axis(np.arange(60) * 7 % 30).reset_index()),
    "row numbers that start again": text(frame().assign(row=np.arange(60) % 20)),
    "pandas' describe": text(pd.concat([frame(), frame().describe()]), index=True),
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
    assert_read_alike(track, read(text()))


@pytest.mark.parametrize("ending", ["csv.gz", "csv.bz2", "csv.xz", "csv.zip", "jsonl.gz"])
def test_a_compressed_table_is_read(ending):
    if ending == "jsonl.gz":
        frame().to_json(f"prices.{ending}", orient="records", lines=True)
    else:
        frame().to_csv(f"prices.{ending}", index=False)
    track = jb.data_track(f"prices.{ending}", "price")
    assert_read_alike(track, read(text()))
    assert track.name == "prices"


def test_a_file_that_unpacks_past_the_limit_or_is_cut_off_is_refused(monkeypatch):
    packed = gzip.compress(text().encode())
    with pytest.raises(jb.JbenchError, match="cannot be read"):
        read(packed[:-40], "table.csv.gz")
    monkeypatch.setattr("jbench.data.tables.MAX_BYTES", len(packed))
    with pytest.raises(jb.JbenchError, match="unpacks to more"):
        read(packed, "table.csv.gz")


def test_a_dataframe_is_read_as_its_file_and_left_unchanged():
    table = frame().astype({"city": "category", "day": "datetime64[s]", "dose": "Float64"}).set_axis([5] * 60)
    before = table.copy()
    track = jb.data_track(table, "price", name="prices", width=8)
    assert_read_alike(track, read(text()))
    pd.testing.assert_frame_equal(table, before)
    assert (track.name, track.model.hidden) == ("prices", (8, 8))


def test_numbers_are_read_to_the_last_digit_in_any_dress():
    values = np.random.default_rng(0).normal(size=200) * 10.0 ** np.arange(-4, 12, 0.08)
    english = pd.Series([f"{value:,}" for value in values])
    german = english.str.translate(str.maketrans(",.", ".,"))
    np.testing.assert_array_equal(read_numbers("$" + english)["."], values)
    np.testing.assert_array_equal(read_numbers(german.str.replace("-", "−") + " €")[","], values)
    assert read_numbers(pd.Series(["1_000", "0x10", "1,2,3", "1 2", "1e", "12.34.56"])).isna().all(axis=None)


def test_savetxts_header_is_read():
    np.savetxt("table.txt", numbers := frame()[["größe", "Price"]], header="size price")
    np.testing.assert_array_equal(jb.data_track("table.txt", "price").data.x[:, 0], numbers["größe"].astype("f4"))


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
        (text(frame().assign(dose=frame().dose.map("USD {}".format))), "line 2.*has a unit, 'USD'"),
        (text(frame().assign(dose=[f"CHF {i}" for i in range(60)])), "has a unit, 'CHF'"),
        (text(frame().assign(dose=[f"{i}.5 {['mg', 'g', 'kg', 'µg'][i % 4]}" for i in range(60)])), "has a unit"),
        (text(frame().assign(dose=frame().dose.map(lambda v: v if v > 0.7 else "<0.7"))), "line 2.*'<0.7' is not"),
        (text(frame().assign(dose=frame().dose.map(lambda v: v if v > 0.7 else "pending"))), "line 2.*not a number"),
        (text(frame().assign(dose=[f"{'$€'[i == 5]}{i}" for i in range(60)])), "line 7.*another currency"),
        (text(frame().assign(dose=frame().dose.map("tensor({})".format))), "line 2.*not a number"),
        (text(header=False), "no header"),
        (text(frame()[["city"]].assign(a=["p", "q"] * 30, b=["u", "v", "w"] * 20), header=False), "no header"),
        ('a,b,price\n1,"x,2\n3,y,4\n5,z",6\n' + "7,x,8\n" * 30, "line 2: a quote"),
        ('a,b,price\n1,"x,2\n3,"y",4\n' + "7,x,8\n" * 30, "line 2: a quote"),
        ("a,price\n" + "".join(f"{7 * i},5,{i}\n" for i in range(30)), "3 cells under a header of 2"),
        ('{"a": 1, "price": 2}\n\n{"a": 1, "price"\n', "line 3.*JSON lines"),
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


def test_a_file_without_a_header_keeps_its_first_row():
    with pytest.raises(jb.JbenchError, match="no header"):  # Even where a value of that row is asked for by name.
        read(text(header=False), target=str(frame().Price[0]))
    assert_read_alike(read(text(header=False), target="6", header="none"), read(text()))


@pytest.mark.parametrize("names", [["0", "1", "2"], ["2019", "2020", "2022"], ["0", "1", "y"], ["a", "b", "y"]])
def test_names_that_look_like_values_are_still_a_header(names):
    rng = np.random.default_rng(0)
    columns = {name: rng.random(40) if name.isdigit() else rng.choice(["a", "y"], 40) for name in names}
    assert len(read(text(pd.DataFrame(columns)), target=names[-1]).data.x) == 40


def test_a_few_doses_are_categories_with_a_warning_and_codes_draw_none():
    doses = text(frame().assign(dose=["10 mg", "20 mg", "50 mg"] * 20))
    assert "'10 mg', and was read as categories" in read(doses).warnings[0]
    assert not read(doses, categories="dose").warnings
    for codes in ([f"ward {i % 30}" for i in range(60)], ["<=50K", ">50K"] * 30, ["1st", "2nd", "3rd"] * 20):
        assert not read(text(frame().assign(dose=codes))).warnings
    assert len(read(text(frame().assign(dose=[f"10.0.{i % 30}.1" for i in range(60)]))).data.one_hot.level) == 35


@pytest.mark.parametrize("label", ["Max", "Min", "SD", "Average", "Total"])
def test_a_last_row_is_a_summary_only_if_its_numbers_say_so(label):
    table = frame()[["city", "größe", "Price"]]
    track = read(text(table.assign(city=[*table.city[:-1], label])))
    assert len(track.data.x) == 60 and f"'{label}', was kept as data" in track.warnings[0]
    statistic = {"SD": "std", "Average": "mean", "Total": "sum"}.get(label, label.lower())
    summary = table[["größe", "Price"]].agg([statistic]).round(2).assign(city=label)
    track = read(text(pd.concat([table, summary])))
    assert len(track.data.x) == 60 and not track.warnings


def test_a_total_that_is_out_of_date_is_left_out_with_a_warning():
    track = read(text(frame()[["city", "größe", "Price"]]) + "Total,70000,150\n")
    assert len(track.data.x) == 60 and "'Total', was left out" in track.warnings[0]


@pytest.mark.parametrize(("name", "first", "kept"), [("year", 1, True), ("when", 1960, True), ("sample", 1, False)])
def test_a_column_that_counts_up_is_kept_if_it_is_a_time_or_on_request(name, first, kept):
    table = text(frame().assign(**{name: np.arange(60) + first}))
    track = read(table)
    assert (f"--keep '{name}'" not in said(track)) == kept == (track.data.x[0, -1] == first)
    np.testing.assert_array_equal(read(table, keep=name).data.x[:, -1], np.arange(60) + first)


def test_a_spreadsheets_own_numbers_have_no_decimal_mark():
    kilos = np.arange(60) // 2 + np.tile([1, 1.125], 30)
    table = pd.DataFrame({"kg": kilos.astype(object), "typed": ["1,5", "2,25"] * 30, "price": np.arange(60) + 0.375})
    table.loc[0, "kg"] = "1,000"
    table.to_excel("table.xlsx", index=False)
    for source in ("table.xlsx", table):
        for decimal in (None, ","):
            data = jb.data_track(source, "price", decimal=decimal).data
            np.testing.assert_array_equal([*data.x.T, *data.y.T], [kilos, [1.5, 2.25] * 30, table.price])


def test_merged_cells_hold_their_value_and_merged_titles_do_not():
    book = openpyxl.Workbook()
    for row in (["Our trial"], ["site", "a", "b"], ["north", 1, 2], [None, 3], ["south", 5, 6], [None, None, 8]):
        book.active.append(row)
    for cells in ("A1:C1", "A3:A4", "B4:C4", "A5:A6"):
        book.active.merge_cells(cells)
    book.save("table.xlsx")
    cells = read_table(Path("table.xlsx"), ["b"]).cells.to_numpy().tolist()
    assert cells == [["north", "1", "2"], ["north", "3", "3"], ["south", "5", "6"], ["south", "", "8"]]


def test_a_rare_class_draws_a_warning():
    assert "class 'ill' of 'Price' is rare, with 2 of 60" in said(
        read(text(frame().assign(Price=["ill"] * 2 + ["ok"] * 58)))
    )
    assert not read(text(frame().assign(Price=["ill"] * 12 + ["ok"] * 48))).warnings


def test_repeated_rows_draw_a_warning_and_can_be_kept_together_or_dropped():
    table = pd.concat([frame(), frame()[:20]]).assign(id=np.arange(80), ward=np.arange(80) // 2 % 39)
    assert "20 of the 80 rows are duplicates" in said(jb.data_track(table, "price", drop="ward"))
    assert_read_alike(jb.data_track(table, "price", drop="ward", repeats="drop"), read(text()))
    for options in ({"drop": "ward"}, {"group": "ward"}):
        track = jb.data_track(table, "price", repeats="together", **options)
        parts = [np.asarray(part) for part in jax.jit(jax.vmap(track.data.splitter.rows))(jax.random.split(KEY, 20))]
        for labels in (np.arange(80) % 60, *([table.ward.to_numpy()] if "group" in options else [])):
            for train, validation, test in zip(*(labels[part] for part in parts), strict=True):
                assert {*train}.isdisjoint([*validation, *test]) and {*validation}.isdisjoint(test)
        assert "duplicates" not in said(track)


def test_repeats_that_cannot_leak_or_are_chance_draw_no_warning():
    twice = pd.concat([frame(), frame()])
    assert not jb.data_track(twice, "price", time="day").warnings
    coins = pd.DataFrame(np.random.default_rng(0).integers(0, 2, (200, 4)), columns=[*"abcy"])
    assert not (track := jb.data_track(coins, "y")).warnings and "as chance gives" in said(track)


def test_test_images_that_are_training_images_draw_a_warning():
    x, y = np.random.default_rng(0).integers(0, 255, (50, 8, 8), np.uint8), np.arange(50) % 2
    np.savez("arrays.npz", x_train=x[:40], y_train=y[:40], x_test=x[30:], y_test=y[30:])
    assert "10 of the 60 rows are duplicates" in jb.data_track("arrays.npz").warnings[0]
    assert jb.data_track("arrays.npz", repeats="drop").data.splitter.sizes == (32, 8, 10)


@pytest.mark.parametrize(
    "offset", [np.int64(2**40), np.int64(-(2**62)), np.uint64(2**63 + 9), np.int32(2**30), np.float64(1e12)], ids=str
)
def test_a_large_offset_in_one_feature_or_target_loses_nothing(offset):
    plain = np.random.default_rng(0).integers(0, 50, (60, 2)).astype(offset.dtype)
    shifted = plain + np.array([offset, 0], offset.dtype)
    np.savez("arrays.npz", x=shifted, y=shifted)
    data = jb.data_track("arrays.npz").data
    tables = [pd.DataFrame(shifted, columns=["a", "b"]).assign(y=np.arange(60) / 7)]
    tables[0].to_csv("table.csv", index=False)
    for stored in (data.x, data.y, *(jb.data_track(each, "y").data.x for each in (*tables, "table.csv"))):
        assert stored.dtype == np.float32
        np.testing.assert_allclose(zscore(stored.astype(float)), zscore(plain.astype(float)), atol=1e-5)


def test_whole_numbers_past_32_bits_do_not_wrap():
    x = np.random.default_rng(0).integers(0, 50, (60, 1)) * 2**32
    np.savez("arrays.npz", x=x, y=x / 2**32 + 0.5)
    inputs, targets = splits(jb.data_track("arrays.npz")).train
    np.testing.assert_allclose(inputs, targets, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"width": 0}, "width must be"),
        ({"depth": 2}, "no option 'depth'"),
        ({"repeats": "apart"}, "together"),
        ({"repeats": "together", "time": "day"}, "--repeats drop"),
        ({"keep": "dose", "drop": "dose"}, "--keep names 'dose'"),
        ({"header": "first"}, "--header takes"),
        ({"target": None, "name": "table.txt", "drop": "dose"}, "--drop is for tables"),
    ],
)
def test_an_option_that_does_not_fit_is_refused(options, message):
    with pytest.raises(jb.JbenchError, match=message):
        read(text(), **options)


@pytest.mark.slow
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


def large_file(kind, monkeypatch):
    """A small file that is treated as a large one, in blocks that do not divide its rows."""
    monkeypatch.setattr("jbench.data.file_data.MAX_DECODED_BYTES", 0)
    monkeypatch.setattr("jbench.data.encoding._BLOCK_VALUES", 1000)
    rng = np.random.default_rng(0)
    if kind == "images":
        np.savez("arrays.npz", x=rng.integers(0, 255, (60, 8, 8, 3), np.uint8), y=np.arange(60) % 2)
        return jb.data_track("arrays.npz")
    table = frame(300).assign(code=rng.choice([None, *map("c{}".format, range(200))], 300))
    return jb.data_track(table.assign(lonely=[5] + [0] * 299), "price", width=4)


@pytest.mark.parametrize("kind", ["table", "images"])
def test_a_large_file_stays_compact_and_decodes_to_the_same_inputs(kind, monkeypatch):
    track = large_file(kind, monkeypatch)
    compact = jax.eval_shape(track.data.stored, KEY)
    largest = max(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(compact))
    assert largest == track.data.x.nbytes == {"table": 300 * 7 * 4, "images": 60 * 8 * 8 * 3}[kind]
    both = jax.jit(lambda key: (rows(track.data.stored(key), slice(None)), track.data(key)))
    for seed in range(5):
        decoded, whole = map(jax.tree.leaves, both(jax.random.key(seed)))
        for first, second in zip(decoded, whole, strict=True):
            np.testing.assert_allclose(first, second, atol=1e-4, strict=True)


@pytest.mark.slow
def test_a_penalty_sees_the_same_inputs_and_a_large_file_scores_the_same(monkeypatch):
    track = large_file("table", monkeypatch)
    whole = dataclasses.replace(track, data=lambda key: track.data(key))

    @jb.arm()
    def shrunk(model):
        return jb.Recipe(model, optax.sgd(0.05), penalty=lambda net, x, y: (net(x) * x).var())

    scores = [jb.fit(each, shrunk, {}, 0).test for each in (track, whole)]
    np.testing.assert_allclose(*scores, rtol=1e-4)


def test_nothing_is_unpickled():
    np.savez("arrays.npz", x=np.array([{}] * 30), y=np.arange(30))
    with pytest.raises(jb.JbenchError, match="plain arrays"):
        jb.data_track("arrays.npz")


@pytest.mark.slow
def test_a_table_reaches_a_verdict_and_one_edited_cell_is_seen():
    results = []
    command = ("run", "optax:sgd", "--data", "t.csv", "--target", "price", "--seeds", 8, "--epochs", 30)
    for content in (text(), with_cell("Price", 9.0)):
        Path("t.csv").write_text(content, encoding="utf-8")
        results.append(cli_json(*command))
    assert results[1]["bench_report"]["budget"]["runs_reused"] == 0 and scores(results[0]) != scores(results[1])
    assert results[0]["practical_verdict"] and "does not speak for new data" in results[0]["limitations"]
    Path("t.csv").write_text(text(frame().assign(Price=np.random.default_rng(1).random(60))), encoding="utf-8")
    assert "constant predictor" in cli(*command, code=3).stderr
