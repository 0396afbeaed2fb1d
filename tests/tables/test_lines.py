"""Every line of a text table is a row, or a header or footer that is certain."""

import io
import random
from contextlib import suppress

import numpy as np
import openpyxl
import pytest

import zarrloader as zl
from tests.support import same_values
from zarrloader.tables.parsing import parse_columns, parse_names, parse_partitions
from zarrloader.tables.table import UnclearTable

HEADER, ROWS = "id,name,day,income", ["1,Ann,2021-03-25,52000.5", "2,Bo,2021-04-02,48000.25", "3,Cy,2021-12-30,1310.75"]
VALUES = {
    "id": [1, 2, 3],
    "name": ["Ann", "Bo", "Cy"],
    "day": np.array(["2021-03-25", "2021-04-02", "2021-12-30"], "M8[D]"),
    "income": [52000.5, 48000.25, 1310.75],
}
UNNAMED = {f"column{number}": values for number, values in enumerate(VALUES.values(), 1)}
ALIGNED = [" ".join(f"{cell:>11}" for cell in line.split(",")) + "  " for line in (HEADER, *ROWS)]
CERTAIN = {
    "units": [HEADER, "-,,date,EUR", *ROWS],
    "units in brackets": [HEADER, ",,(local),[k$/a]", *ROWS],
    "dashes for units": [HEADER, "-,,,-", *ROWS],
    "long dashes for units": [HEADER, "\u2013,\u2013,\u2013,\u2013", *ROWS],
    "headings above groups": ["Person,,Pay,", HEADER, *ROWS],
    "one heading over all": ["Details,,Money,Money", HEADER, *ROWS],
    "titles": ["Pay in 2021", "Exported,2021-03-04,,", "", HEADER, *ROWS],
    "a long preamble": [*(f"# line {number}, of many" for number in range(300)), HEADER, *ROWS],
    "a comment as wide as the table": ["# a, b, c, d", HEADER, *ROWS],
    "names and units as comments": ["# about", f"# {HEADER}", "# -,-,date,EUR", *ROWS],
    "comments among the rows": [HEADER, "# first", ROWS[0], "# a, b, c, d", *ROWS[1:], "# end"],
    "a rule": [HEADER, "---,---,---,---", *ROWS],
    "the header again": [HEADER, ROWS[0], HEADER, ROWS[1], f"\ufeff{HEADER}", ROWS[2]],
    "the header twice": [HEADER, HEADER, *ROWS],
    "empty rows": [",,,", HEADER, ",,,", ROWS[0], "   ", ROWS[1], '"","","",""', ROWS[2], ",,,", ""],
    "two carriage returns": [f"{line}\r\r" for line in (HEADER, *ROWS)],
    "empty columns": [f",{line},," for line in (HEADER, *ROWS)],
    "a delimiter after the header": [f"{HEADER},", *ROWS],
    "a total": [HEADER, *ROWS, "Total,,,101311.5"],
    "a total under the names": [HEADER, *ROWS, ",Total,,101311.5"],
    "a total and a page line": [HEADER, *ROWS, "Grand Total: 3,,,", "Page 1 of 1,,,"],
    "notes": [HEADER, *ROWS, "", "Source: payroll, 2021", "Figures are provisional"],
    "a count of rows": [HEADER, *ROWS, "(3 rows)"],
    "aligned": ALIGNED,
    "aligned above a rule": [ALIGNED[0], "----- ----- ----- -----", *ALIGNED[1:]],
    "aligned with tabs too": [f"{line[:24]}\t{line[24:]}" for line in ALIGNED],
    "double colons": [line.replace(",", "::") for line in (HEADER, *ROWS)],
    "names of months": [
        HEADER, "1,Ann,25 Mar 2021,52000.5", "2,Bo,2-APR-2021,48000.25", '3,Cy,"December 30, 2021",1310.75'
    ],
}  # fmt: skip


def text(lines):
    return "".join(f"{line}\n" for line in lines)


def require_exactly(found, expected):
    assert list(found) == list(expected)
    same_values(found, expected)


@pytest.mark.parametrize("form", CERTAIN)
def test_what_is_certain_is_passed_over(read, form):
    require_exactly(read(text(CERTAIN[form]), "t.txt"), VALUES)


@pytest.mark.parametrize("lines", [ROWS, ALIGNED[1:], ["|1x3 Cross validator", *ROWS], ["% made by hand", *ROWS]])
def test_a_table_without_a_header_keeps_its_first_row(read, lines):
    require_exactly(read(text(lines), "t.data"), UNNAMED)


@pytest.mark.parametrize(
    ("lines", "named", "expected"),
    [
        ([HEADER, "Number,Called,Paid on,Gross pay", *ROWS], "line 2", VALUES),
        ([HEADER, *ROWS, ",,,101311.5"], "line 5", VALUES),
        ([HEADER, *ROWS, ",Average,,33770.5"], "line 5", VALUES),
        ([HEADER, *ROWS, "checked by,Dee"], "line 5", VALUES),
        (["7,8", *ROWS], "line 1", UNNAMED),
        (["a,a,b", "x,y,x", "1,2,3", "4,5,6"], None, {"a x": [1, 4], "a y": [2, 5], "b x": [3, 6]}),
        (["Price,Close", "Ticker,A", "Date,", "1,7", "2,8"], "line 2", {"Price": [1, 2], "Close": [7, 8]}),
        (["It was good.", "A dull film."], "line 1", {"column1": ["It was good.", "A dull film."]}),
        (["im1", "im2"], "line 1", {"column1": ["im1", "im2"]}),
        (["1,2,3,4,5", "5,3,4,1,2"], "line 1", {"1": [5], "2": [3], "3": [4], "4": [1], "5": [2]}),
    ],
)  # fmt: skip
def test_what_is_unclear_names_its_line_and_the_first_way_goes_on(read, lines, named, expected):
    if named is None:
        return require_exactly(read(text(lines)), expected)
    with pytest.raises(UnclearTable, match=named) as error:
        read(text(lines))
    way = error.value.ways[0]
    require_exactly(read(text(lines), header=way.header, footer=way.footer), expected)


@pytest.mark.parametrize(
    ("lines", "rows"),
    [
        (["film,year,score", "Heat,1995,8.3", "Alien,1979,8.5", "Total Recall,1990,7.5"], 3),
        (["sex,n", "Male,1", "Total,3", "Male,2", "Total,6"], 4),
        (["land,a,b", "Peru,1,2", "Togo,3,4", "Zimbabwe,,"], 3),
        (["colour,n,k", "#ff0000,1,2", "#00ff00,3,4"], 2),
        (["a,b,c", "1.5,2.5,0.5", ",,", "1.0,2.0,3.0"], 3),
        (["a,b,c", "1,2,3", "4,5,6", ",7,1"], 3),
        (["?,1.5,a", "2,?,b", "3,2.5,a"], 3),
        (["Bob,1,2,3", "Al,5,9,2", "Cy,7,1,3"], 3),
        (["1,2,3,4,5", "6,7,8,9,10"], 2),
        (["a.jpg sea lion", "my b.jpg cat", "c.jpg dog"], 3),
        (["1|Toy, The|0|1", "2|Net, The|1|0"], 2),
        (["33,Walk,0.5;", "33,Walk,0.7;"], 2),
        (["#f00,1,2", "#0f0,3,4", "#00f,4,4", "red,5,6", "blue,7,1"], 5),
        (["# made by hand", "name", "Ann", "Bo", "", "Source: a list"], 2),
        (["name", "Room 1", "Room 2"], 2),
    ],
)
def test_rows_are_told_from_what_they_resemble(read, lines, rows):
    read(text(lines), "t.txt", missing=("?",))
    assert read.table.rows == rows


@pytest.mark.parametrize("lines", [["k,v", "a,low", "b,1", "c,2"], ["v,k", "1,a", "2,b", "low,c"]])
def test_a_dtype_makes_a_row_of_an_unclear_line(read, lines):
    with pytest.raises(UnclearTable):
        read(text(lines))
    assert "low" in read(text(lines), texts=["v"], with_dtype=frozenset("v"))["v"]


def test_the_options_count_lines_as_an_editor_does(read):
    lines = ["junk,1", "", HEADER, "0,Skip,2021-01-01,0", *ROWS, "4,Di,2021-01-01,1", "", "5,Ed,2021-01-01,2", ""]
    require_exactly(read(text(lines), header=4, footer=3), VALUES)
    assert read(text([HEADER, *ROWS]), header=0, texts=["column1", "column3", "column4"])["column1"][0] == "id"
    assert read(text([HEADER, *ROWS, ",Total,,101311.5"]), footer=0)["name"][-1] == "Total"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be", "cp1252"])
def test_lines_are_told_apart_on_every_page(read, small_pages, encoding):
    lines = ["n,word,v"]
    for number in range(300):
        lines += [f'{number},"é\n{number}",0.5', *(["n,word,v", "# more", ",,"] if number % 37 == 5 else [])]
    mark = "\ufeff" * encoding.endswith("be")
    found = read((mark + text([*lines, "Total,,150", *[",,"] * 400])).encode(encoding))
    require_exactly(found, {"n": range(300), "word": [f"é\n{number}" for number in range(300)], "v": [0.5] * 300})
    with pytest.raises(UnclearTable, match=f"line {text(lines).count(chr(10)) + 1}: 'low'"):
        read((mark + text([*lines, "300,x,low", "301,x,1"])).encode(encoding))


@pytest.mark.parametrize(
    ("cells", "way"),
    [
        (["1.5", "?", "?", "?"], {"missing": ("?",)}),
        (["1.5", "2.5", "about 3"], {"missing": ("about 3",)}),
        (["1.5", '"2,5"', "3.5"], {"missing": ("2,5",)}),
        (["2021-03-04", "2021-03-05", "unknown"], {"missing": ("unknown",)}),
        ([*map(str, range(100)), "C17"], {"texts": ("v",)}),
    ],
)
def test_a_stray_word_stops_with_the_likeliest_way_first(read, cells, way):
    with pytest.raises(UnclearTable) as error:
        read(text(["n,v", *(f"1,{cell}" for cell in cells)]))
    assert {key: getattr(error.value.ways[0], key) for key in way} == way


@pytest.mark.parametrize("cells", [["0", "1", "2", "3+"] * 5, ["01234", "99501", "N1 5AB"], ["a", "b", "c", "d", "1"]])
def test_classes_and_identifiers_with_numbers_among_them_are_text(read, cells):
    assert read(text(["n,v", *(f"1,{cell}" for cell in cells)]))["v"].tolist() == cells


def test_thousands_are_not_taken_for_a_missing_number(read):
    found = read("a;b\n999,000;999,000\n999;0,125\n1,250,000;1,500\n", missing=("999",))
    same_values(found, {"a": [999000, np.nan, 1250000], "b": [np.nan, 0.125, 1.5]})


def test_a_missing_number_is_matched_however_it_is_spelt(read):
    content = "a;b;c;d\n1,5;7;x;1\n-200,0;-200;-200;1\n2,5;8;?;1\n-200;-200;y;1\n"
    read(content)
    assert read.table.sentinels == {"a": "-200", "b": "-200"}
    gaps = {"a": [1.5, np.nan, 2.5, np.nan], "b": [7, np.nan, 8, np.nan], "c": ["x", None, None, "y"], "d": [1] * 4}
    require_exactly(read(content, missing=("-200", "?")), gaps)
    same_values(read("a,b\n1,-2.0e2\n2,?\n3,1\n", missing=("-200", "?")), {"b": [np.nan, np.nan, 1]})


def test_quoted_and_missing_cells_among_aligned_numbers(read):
    content = '18.0   8   130.0\t"chevy  malibu"\n25.0   4   ?    \t"ford pinto"\n 9.0   8   193.0\t"hi 1200d"\n'
    found = read(content, "cars.data", missing=("?",))
    same_values(found, {"column3": [130, np.nan, 193], "column4": ["chevy  malibu", "ford pinto", "hi 1200d"]})


def test_years_name_the_columns_below_a_preamble(read):
    lines = ['"Data Source","Indicators",', "", '"Updated","2024-06-28",', "", '"Land","Code","1960","1961","1962",']
    found = read(text([*lines, '"Aruba","ABW","","5.5","6",', '"Peru","PER","","7","8.5",']))
    assert list(found) == ["Land", "Code", "1960", "1961", "1962"]
    same_values(found, {"Land": ["Aruba", "Peru"], "1962": [6, 8.5]})


def test_a_workbook_is_read_as_its_csv_would_be(read):
    book, saved = openpyxl.Workbook(), io.BytesIO()
    rows = zip(*(np.asarray(values).tolist() for values in VALUES.values()))
    for row in (["Pay"], [], list(VALUES), ["-", None, "date", "EUR"], *rows, ["Total", None, None, 101311.5]):
        book.active.append(row)
    book.save(saved)
    require_exactly(read(saved.getvalue(), "t.xlsx"), VALUES)
    assert "footer from line 8" in read.said
    book.create_sheet("other").append(["a", "b"])
    book.save(saved := io.BytesIO())
    with pytest.raises(zl.ZarrloaderError, match="its sheets .Sheet, other. differ"):
        read(saved.getvalue(), "t.xlsx")


@pytest.mark.parametrize(
    ("content", "name"),
    [("% c\n@RELATION iris\n@attribute a real\n@data\n1,2\n", "ARFF"), ("+1 3:1 11:0.5\n-1 5:1 7:1\n", "LIBSVM")],
)
def test_other_formats_of_text_are_refused_by_name(read, content, name):
    with pytest.raises(zl.ZarrloaderError, match=name):
        read(content, "t.txt")


@pytest.mark.parametrize(
    "cells",
    [["01234", "99501"], ["1", "2"], ["0.5", "1e-3"], ["2021-03-25", "2021-04-02"], ["true", "false"], ["a", "1"]],
)
def test_a_cell_means_the_same_in_a_data_table_a_label_table_and_a_path(read, cells):
    expected = read(text(["n,v", *(f"1,{cell}" for cell in cells)]))["v"]
    for found in (parse_columns({"v": cells}, "labels.csv").values["v"], parse_names(cells)):
        assert found.dtype == expected.dtype
        assert found.tolist() == expected.tolist()


def test_names_in_paths_stay_apart_and_fit_what_is_stored():
    assert parse_names(["1.1", "1.10"]).tolist() == ["1.1", "1.10"]
    assert parse_names(["007", "12"], np.dtype("i8")).tolist() == [7, 12]
    assert parse_partitions(["01", "12"]).tolist() == [1, 12]
    assert parse_partitions(["01234", "12"]).tolist() == ["01234", "12"]


def mutated(rng):
    data = bytearray(text(rng.choice(list(CERTAIN.values()))[-12:]).encode())
    for _ in range(rng.randint(1, 4)):
        at = rng.randrange(len(data) + 1)
        data[at : at + rng.choice([0, 1, 1, 9])] = bytes([rng.choice(b'"",;:| \t\r\n\n\x00\x1a\xff0.#%?-')])
    return bytes(data[: rng.randint(len(data) // 2, 2 * len(data))])


def test_mutated_tables_are_read_or_refused_with_their_cause(read):
    rng, count = random.Random(0), 0
    for _ in range(120):
        with suppress(UnclearTable):
            try:
                found = read(
                    mutated(rng), "t.txt", header=rng.choice([None] * 4 + [0, 2]), footer=rng.choice([None] * 4 + [1])
                )
            except zl.ZarrloaderError as error:
                assert "damaged or truncated" not in str(error)  # which is said for an error that nobody foresaw
                continue
            assert all(len(column) == read.table.rows for column in found.values())
            count += 1
    assert 20 < count < 120


@pytest.mark.parametrize("lines", [["a,b,c", "-,-,-", "1,2,3", "4,5,6"], ["a,b,c", ",-,-", "x,2,3", "y,-,6", "z,8,9"]])
def test_dashes_that_could_be_missing_values_are_no_header(read, lines):
    with pytest.raises(UnclearTable, match="line 2: '-'"):
        read(text(lines))


def test_dashes_are_a_row_in_text_or_if_they_are_called_missing(read):
    assert read("a,b,c\n-,-,-\nx,y,z\nu,v,w\n")["a"].tolist() == ["-", "x", "u"]
    found = read(text([HEADER, "-,,,-", *ROWS]), missing=("-",))
    np.testing.assert_array_equal(found["id"], [np.nan, 1, 2, 3])


@pytest.mark.parametrize("form", ["\u2212{}", "\u2013{}", "{}-", "({})", "\uff11\uff0e\uff15"])
@pytest.mark.parametrize("decimals", ["", ".5"])
def test_oddly_spelt_numbers_are_neither_classes_nor_missing(read, form, decimals):
    cells = ["7", "8", *(form.format(f"{number}{decimals}") for number in range(1, 10))]
    content = text(["n,change", *(f"{number},{cell}" for number, cell in enumerate(cells))])
    with pytest.raises(UnclearTable, match=r"line 4.*plain digits and signs") as stop:
        read(content)
    assert [way.arguments() for way in stop.value.ways] == [["--dtype", "change=text"]]
    assert read(content, texts=["change"])["change"].tolist() == cells


def test_oddly_spelt_numbers_stay_text_in_every_way_on(read):
    with pytest.raises(UnclearTable) as stop:
        read("a,b\n1,2\n?,3\n4,\u22125\n")
    assert stop.value.ways[0].arguments() == ["--missing", "?", "--dtype", "b=text"]


def test_text_that_looks_like_something_else_is_mentioned(read):
    assert read("n,a,b\n1,\u22121,New\xa0York\n2,\u22122,New York\n")["b"].tolist() == ["New\xa0York", "New York"]
    assert "a stays text" in read.said and "no-break spaces" in read.said
